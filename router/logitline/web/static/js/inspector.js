// One token's numbers, and its alternatives as bars that continue the passage.

import { element } from "./dom.js";
import { surprise } from "./passage.js";
import { isBytes, nameOf } from "./spelling.js";
import { bar, bars, figureList, note, percent, spread } from "./widgets.js";

const HINT = "Point at a token, or Tab to the text and use the arrow keys, to see its rank and what else could have come.";

/** `onPick` gets an alternative's id, and whether the keyboard chose it. */
export function showInspector(panel, token, index, onPick) {
  if (!token) return panel.replaceChildren(element("p", { className: "hint" }, HINT));
  const { id, label, logprob, rank, alternatives } = token;
  const title = element("h2", { dir: "auto" }, nameOf(label));
  panel.replaceChildren(spread(title, note(`position ${index + 1} · id ${id}`)));
  if (isBytes(label)) panel.append(note("These bytes are a character or a part of one, in UTF-8."));
  if (logprob === null) return panel.append(note("Nothing comes before the first token, so it has no probability."));

  title.dataset.surprise = surprise(logprob);
  const rows = alternatives.map((other) => {
    const onclick = (event) => onPick(other.id, event.detail === 0);
    const row = bar({ label: nameOf(other.label), share: Math.exp(other.logprob), current: other.id === id, onclick });
    row.title = `id ${other.id}, logprob ${other.logprob}`;
    return row;
  });
  panel.append(
    figureList({ Probability: percent(Math.exp(logprob)), Logprob: logprob.toFixed(4), Rank: rank }),
    withArrowKeys(bars(rows)),
    note("Choose one to continue from there."),
  );
}

function withArrowKeys(list) {
  list.addEventListener("keydown", (event) => {
    const { previousElementSibling, nextElementSibling } = event.target;
    const next = { ArrowUp: previousElementSibling, ArrowDown: nextElementSibling }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    next?.focus();
  });
  return list;
}
