// Builds elements. Strings only ever become text nodes.

export function element(tag, properties, ...children) {
  const { dataset, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  Object.assign(node.dataset, dataset);
  node.append(...children);
  return node;
}

export const fromTemplate = (id) => document.getElementById(id).content.cloneNode(true);

/** The elements under `root`, by their data-part. */
export function partsOf(root) {
  return Object.fromEntries(Array.from(root.querySelectorAll("[data-part]"), (node) => [node.dataset.part, node]));
}

// Writing the same again would undo a reader's selection, and make a screen reader repeat it.

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(parent, nodes) {
  const old = [...parent.childNodes];
  let same = 0;
  while (same < old.length && old[same] === nodes[same]) same++;
  for (const node of old.slice(same)) node.remove();
  for (const node of nodes.slice(same)) parent.append(node);
}

/** Unlike `disabled` or `hidden`, this leaves a button its place and the focus. */
export const enable = (button, enabled) => button.setAttribute("aria-disabled", !enabled);

export function onPress(button, action) {
  button.addEventListener("click", () => button.getAttribute("aria-disabled") === "true" || action());
}

/** A double click on a button counts once, wherever its second half lands, unless the button has data-repeats. */
export function ignoreSecondClicks() {
  const countsOnce = (target) => target.closest("button:not([data-repeats])");
  let first = null;
  for (const type of ["mousedown", "click"]) {
    const filter = (event) => {
      if (event.detail === 1 && type === "mousedown") first = countsOnce(event.target);
      if (event.detail < 2 || !(first || countsOnce(event.target))) return;
      event.preventDefault();
      event.stopPropagation();
    };
    addEventListener(type, filter, { capture: true });
  }
}
