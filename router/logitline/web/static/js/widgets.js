// Small pieces that several views show.

import { element } from "./dom.js";

const LABELS = new Map(
  Object.entries({
    model: "Model",
    prompt: "Text",
    messages: "Messages",
    input: "Input",
    questions: "Questions",
    tools: "Tools",
    reasoning_effort: "Reasoning",
    max_tokens: "Max tokens",
    temperature: "Temperature",
    top_p: "Top-p",
    seed: "Seed",
    logprobs: "Alternatives",
    top_logprobs: "Alternatives",
  }),
);

export const note = (text) => element("p", { className: "note" }, text);

export const spread = (...children) => element("div", { className: "spread" }, ...children);

export const bars = (rows) => element("div", { className: "bars" }, ...rows);

/** A row that is filled to `share` of its width. With `onclick` it is a button. */
export function bar({ label, share, value = percent(share), current = false, onclick }) {
  const row = element(
    onclick ? "button" : "div",
    { className: "bar", ariaCurrent: current ? "true" : null, onclick },
    element("bdi", { className: "bar-label" }, label),
    element("span", { className: "bar-value" }, value),
  );
  row.style.setProperty("--share", `${100 * share}%`);
  return row;
}

/** The rows of a <dl>, without those that have no value. */
export function figures(values) {
  return Object.entries(values)
    .filter(([, value]) => value != null && value !== "")
    .map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, String(value))));
}

export const figureList = (values) => element("dl", { className: "figures" }, ...figures(values));

export function percent(share) {
  if (share < 0.0001) return "<0.01%";
  return `${(100 * share).toFixed(share < 0.01 ? 2 : 1)}%`;
}

export const signed = (value, digits) => `${value > 0 ? "+" : ""}${value.toFixed(digits)}`;

/** Of a model, without its owner or its folders. */
export const shortName = (name) => name.split("/").findLast(Boolean) ?? name;

/** No message hides the box. The server puts names between backticks, and those of fields become their labels. */
export function showError(box, message = "") {
  if (box.dataset.message === message) return; // or a screen reader would repeat it
  box.dataset.message = message;
  box.hidden = !message;
  const quoted = (name) => LABELS.get(name) ?? element("code", {}, name);
  box.replaceChildren(...message.split("`").map((text, index) => (index % 2 ? quoted(text) : text)));
}
