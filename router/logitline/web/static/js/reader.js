// The coloured tokens of a run's passages, and choosing one of them by pointer or keyboard.

import { blocksOf } from "./blocks.js";
import { element, setChildren } from "./dom.js";
import { levelOf } from "./scales.js";
import { looksSpecial, marked, spell } from "./spelling.js";

// A pointer on its way to the alternatives crosses other tokens, and must not select them.
const HOVER_MS = 70;

/** `choose` has `point` and `pin`, which take a place: {passage, index}. */
export function mountReader({ scroller, welcome, inspector, blocks: list }, choose) {
  const drawn = new WeakMap(); // each token's node, which keeps the focus for as long as the token is shown
  const places = new WeakMap();
  let nodes = []; // by passage and index
  let selected = null;
  let tabStop = null;
  let hoverTimer = 0;

  const placeOf = (target) => places.get(target.closest(".token"));

  /** The whole text is one stop for Tab. */
  function moveTabStop(node) {
    if (tabStop) tabStop.tabIndex = -1;
    tabStop = node;
    if (node) node.tabIndex = 0;
  }

  function tokenNodes({ tokens }, passage) {
    return spell(tokens).map((text, index) => {
      const token = tokens[index];
      if (drawn.get(token)?.text !== text) drawn.set(token, { text, node: tokenNode(token, text) });
      const { node } = drawn.get(token);
      if (!places.has(node)) places.set(node, { passage, index });
      return node;
    });
  }

  function blockNode({ kind, heading = "", text = "", passage, start, end }, at) {
    const old = list.children[at];
    const isSame = old?.dataset.kind === kind && old.dataset.heading === heading && old.firstChild.textContent === text;
    const node = isSame ? old : emptyBlock(kind, heading, text, passage !== undefined);
    if (passage !== undefined) setChildren(node.lastChild, nodes[passage].slice(start, end));
    return node;
  }

  list.addEventListener("pointermove", ({ target }) => {
    clearTimeout(hoverTimer);
    if (placeOf(target)) hoverTimer = setTimeout(choose.point, HOVER_MS, placeOf(target));
  });
  list.addEventListener("pointerleave", () => clearTimeout(hoverTimer));
  list.addEventListener("click", ({ target }) => placeOf(target) && choose.pin(placeOf(target)));
  // Not on a pointer's press, which may begin to select text.
  list.addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && choose.pin(placeOf(target)));
  list.addEventListener("keydown", (event) => {
    const all = nodes.flat();
    const next = !event.altKey && !event.metaKey && neighbour(all, all.indexOf(event.target), event.key);
    if (!next) return;
    event.preventDefault();
    next.focus();
    choose.pin(placeOf(next));
  });

  return {
    /** The view follows new tokens if it is at the end, unless it has to `stay`. */
    draw(passages, isNew, stay) {
      if (isNew) clearTimeout(hoverTimer);
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
      nodes = passages.map(tokenNodes);
      setChildren(list, blocksOf(passages).map(blockNode));
      welcome.hidden = passages.length > 0;
      if (!tabStop?.isConnected) moveTabStop(nodes.at(-1)?.[0]);
      if (isNew && passages[0]?.tokens[0]?.source.typed) scroller.scrollTop = 0;
      else if (isNew || (atEnd && !stay)) scroller.scrollTop = scroller.scrollHeight;
    },

    select(place) {
      const node = place && nodes[place.passage][place.index];
      if (node === selected) return;
      if (selected) selected.ariaSelected = "false";
      selected = node;
      if (!node) return;
      node.ariaSelected = "true";
      moveTabStop(node);
    },

    /** Scrolls the text to the selected token. With `page` the page too, if the inspector would cover the token. */
    reveal(page) {
      if (!selected) return;
      const [frame, box] = [scroller, selected].map((each) => each.getBoundingClientRect());
      if (box.bottom <= frame.top || box.top >= frame.bottom) scroller.scrollTop += box.top - frame.top - frame.height / 2;
      if (page) uncover(selected, inspector);
    },

    focus: () => selected?.focus(),
  };
}

function emptyBlock(kind, heading, text, hasTokens) {
  const said = element("span", { className: "said" }, text);
  const node = element("div", { className: "block", dataset: { kind, heading } }, said);
  const listbox = { role: "listbox", ariaOrientation: "horizontal", ariaLabel: heading || "Tokens" };
  if (hasTokens) node.append(element("span", listbox));
  return node;
}

function tokenNode(token, text) {
  const content = marked(text).map(({ mark, text }) => (mark ? element("span", { dataset: { mark } }, text) : text));
  const node = element("span", { className: "token", role: "option", tabIndex: -1 }, ...content);
  const level = levelOf(token);
  if (level) node.dataset.level = level;
  node.classList.toggle("special", looksSpecial(token.label));
  node.classList.toggle("picked", token.picked === true);
  return node;
}

/** On a narrow screen the inspector lies over the foot of the page. */
function uncover(node, cover) {
  if (getComputedStyle(cover).position !== "fixed") return;
  const { top, bottom, height } = node.getBoundingClientRect();
  scrollBy(0, Math.min(top - height, Math.max(0, bottom + height - cover.getBoundingClientRect().top)));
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
