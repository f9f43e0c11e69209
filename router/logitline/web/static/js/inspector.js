// One token's numbers, and its alternatives as bars that continue the passage.

import { element } from "./dom.js";
import { DIFFERENCE, levelOf } from "./scales.js";
import { isBytes, nameOf } from "./spelling.js";
import { bar, bars, figureList, note, percent, shortName, signed } from "./widgets.js";

const HINT = "Point at a token, or Tab to the text and use the arrow keys, to see its rank and what else could have come.";

/** Gives a function that shows a token. `onPick` gets the alternative that was chosen. */
export function mountInspector({ token: panel }, onPick) {
  let shown = false;
  const rows = () => [...panel.querySelectorAll("button.bar")];

  panel.addEventListener("keydown", (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    rows()[rows().indexOf(event.target) + step]?.focus();
  });

  return (token, index) => {
    if (token === shown) return;
    shown = token;
    const focused = rows().indexOf(document.activeElement);
    const scrolled = panel.parentElement.scrollTop;
    panel.replaceChildren(...(token ? content(token, index, onPick) : [element("p", { className: "hint" }, HINT)]));
    if (focused < 0) return;
    panel.parentElement.scrollTop = scrolled;
    (rows()[focused] ?? rows().at(-1))?.focus({ preventScroll: true });
  };
}

/** What comes before the alternatives has one height for all tokens, so that choosing one moves none. */
function content(token, index, onPick) {
  const { id, label } = token;
  const title = element("h2", { dir: "auto", dataset: { level: levelOf(token) } }, nameOf(label));
  const bytes = isBytes(label) ? [note("These bytes are a character or a part of one, in UTF-8.")] : [];
  return [note(`position ${index + 1} · id ${id}`), title, ...body(token, index, onPick), ...bytes];
}

function body(token, index, onPick) {
  const { other, source } = token;
  if (levelOf(token) === null) {
    return [note(index ? "This token was not scored." : "Nothing comes before the first token, so it has no probability.")];
  }
  if (!other) return [...numbers(token, onPick), note(`By ${shortName(source.model)}. Choose one to continue from there.`)];
  const under = (letter, each) => [element("h3", {}, `${letter}: ${shortName(each.source.model)}`), ...numbers(each)];
  return [figureList({ "B minus A": signed(DIFFERENCE.value(token), 4) }), ...under("A", token), ...under("B", other)];
}

function numbers({ id, logprob, rank, alternatives }, onPick) {
  const rows = alternatives.map((other) => {
    const onclick = onPick && (() => onPick(other));
    const row = bar({ label: nameOf(other.label), share: Math.exp(other.logprob), current: other.id === id, onclick });
    row.title = `id ${other.id}, logprob ${other.logprob}`;
    return row;
  });
  return [figureList({ Probability: percent(Math.exp(logprob)), Logprob: logprob.toFixed(4), Rank: rank }), bars(rows)];
}
