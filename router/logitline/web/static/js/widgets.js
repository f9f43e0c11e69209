// Small pieces that several views show.

import { element } from "./dom.js";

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

/** An empty message hides the box. The server puts field names between backticks. */
export function showError(box, message = "") {
  if (box.dataset.message === message) return; // or a screen reader would repeat it
  box.dataset.message = message;
  box.hidden = !message;
  box.replaceChildren(...message.split("`").map((text, index) => (index % 2 ? element("code", {}, text) : text)));
}

/** Runs one task at a time: a new one, or `stop`, aborts the one before. Failures go to `errorBox`. */
export function taskRunner(errorBox, onChange) {
  let running = null;
  return {
    get busy() {
      return running !== null;
    },
    stop: () => running?.abort(),
    async run(task) {
      running?.abort();
      const own = (running = new AbortController());
      showError(errorBox);
      onChange();
      try {
        await task(own.signal);
      } catch (error) {
        if (!own.signal.aborted) {
          showError(errorBox, error.message);
          errorBox.scrollIntoView({ block: "nearest" });
        }
      }
      if (running === own) running = null;
      onChange();
    },
  };
}

/** Ctrl+Enter submits from a text area. With `plainEnter` so does Enter, and Shift+Enter breaks the line. */
export function submitByKey(form, plainEnter = false) {
  form.elements.text.addEventListener("keydown", (event) => {
    const wanted = event.ctrlKey || event.metaKey || (plainEnter && !event.shiftKey);
    if (event.key !== "Enter" || event.isComposing || !wanted) return;
    event.preventDefault();
    form.requestSubmit();
  });
}
