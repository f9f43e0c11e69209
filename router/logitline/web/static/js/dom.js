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
