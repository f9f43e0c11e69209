// The coloured tokens of a passage, and choosing one of them by pointer or keyboard.

import { element } from "./dom.js";
import { SURPRISE_BOUNDS, surprise } from "./passage.js";
import { isBytes, looksSpecial, marked, speller } from "./spelling.js";

// A pointer on its way to the alternatives crosses other tokens, and must not select them.
const HOVER_MS = 70;

export function mountReader({ scroller, welcome, turns, lead, tokens: list, legend }, onSelect) {
  let passage = null;
  let spell = null;
  let nodes = [];
  let selected = null;
  let tabStop = null;
  let hoverTimer = 0;

  const indexOf = (target) => nodes.indexOf(target.closest(".token"));

  /** The whole passage is one stop for Tab. */
  function moveTabStop(node) {
    if (tabStop) tabStop.tabIndex = -1;
    tabStop = node;
    node.tabIndex = 0;
  }

  list.addEventListener("pointermove", ({ target }) => {
    clearTimeout(hoverTimer);
    const index = indexOf(target);
    if (index >= 0 && nodes[index] !== selected) hoverTimer = setTimeout(onSelect, HOVER_MS, index);
  });
  list.addEventListener("pointerleave", () => {
    clearTimeout(hoverTimer);
    const focused = indexOf(document.activeElement);
    if (focused >= 0 && nodes[focused] !== selected) onSelect(focused);
  });
  list.addEventListener("focusin", ({ target }) => onSelect(indexOf(target)));
  list.addEventListener("keydown", (event) => {
    const next = !event.altKey && !event.metaKey && neighbour(nodes, indexOf(event.target), event.key);
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
  legend.append(element("li", {}, "Probability"), ...legendItems());

  return {
    reset(next) {
      clearTimeout(hoverTimer);
      [passage, spell, nodes, tabStop] = [next, speller(), [], null];
      welcome.hidden = passage !== null;
      turns.replaceChildren(...(passage?.turns ?? []).map(turnNode));
      lead.textContent = passage?.lead ?? "";
      list.replaceChildren();
      scroller.scrollTop = passage?.ending === "scored" ? 0 : scroller.scrollHeight;
    },

    /** Shows the tokens that have come since the last call. */
    extend() {
      if (!passage) return;
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
      for (const token of passage.tokens.slice(nodes.length)) nodes.push(list.appendChild(tokenNode(token, spell)));
      if (!tabStop && nodes.length) moveTabStop(nodes[0]);
      if (atEnd && passage.ending !== "scored") scroller.scrollTop = scroller.scrollHeight;
    },

    select(index) {
      if (selected) selected.ariaSelected = "false";
      selected = nodes[index] ?? null;
      if (!selected) return;
      selected.ariaSelected = "true";
      moveTabStop(selected);
      keepInView(scroller, selected);
    },

    markPicked: (index) => nodes[index].classList.add("picked"),
    focus: () => selected?.focus(),
  };
}

function tokenNode({ label, logprob, picked }, spell) {
  const text = spell(label);
  const pieces = marked(text);
  if (isBytes(label) && /^ ?$/.test(text)) pieces.push({ mark: "…", text: "" }); // its character is still to come
  const content = pieces.map(({ mark, text }) => (mark ? element("span", { dataset: { mark } }, text) : text));
  const node = element("span", { className: "token", role: "option", tabIndex: -1 }, ...content);
  if (logprob !== null) node.dataset.surprise = surprise(logprob);
  node.classList.toggle("special", looksSpecial(label));
  node.classList.toggle("picked", picked === true);
  return node;
}

const turnNode = ({ role, content }) => element("p", { className: "turn", dir: "auto", dataset: { role } }, content);

function legendItems() {
  const names = [...SURPRISE_BOUNDS.map((bound) => `≥${100 * bound}%`), `<${100 * SURPRISE_BOUNDS.at(-1)}%`];
  return names.map((name, level) => element("li", { dataset: { surprise: level } }, name));
}

/** Unlike scrollIntoView, this leaves the page itself where it is. */
function keepInView(scroller, node) {
  const [frame, box] = [scroller, node].map((each) => each.getBoundingClientRect());
  if (box.bottom <= frame.top || box.top >= frame.bottom) scroller.scrollTop += box.top - frame.top - frame.height / 2;
}

function neighbour(nodes, index, key) {
  if (key === "ArrowUp" || key === "ArrowDown") return onNextLine(nodes, index, key === "ArrowUp" ? -1 : 1);
  return nodes[{ ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: nodes.length - 1 }[key]];
}

/** The token nearest to this one on the line below (step 1) or above (step -1). */
function onNextLine(nodes, index, step) {
  // A token's leading space may stay behind on the line above.
  const boxOf = (node) => [...node.getClientRects()].reduce((a, b) => (b.width >= a.width ? b : a));
  const sameLine = (a, b) => Math.abs(a.bottom - b.bottom) < Math.max(a.height, b.height) / 2;
  const from = boxOf(nodes[index]);
  const distance = (node) => Math.abs(boxOf(node).left - from.left);
  let best = null;
  for (let at = index + step; nodes[at]; at += step) {
    const node = nodes[at];
    if (sameLine(boxOf(node), from)) continue;
    if (best && !sameLine(boxOf(node), boxOf(best))) break;
    if (!best || distance(node) < distance(best)) best = node;
  }
  return best;
}
