// Forms as plain values, their checks, and their model pickers.

import { element } from "./dom.js";
import { onServer, server } from "./server.js";
import { shortName } from "./widgets.js";

const valueKey = (field) => (field.type === "checkbox" ? "checked" : "value");
const checks = new WeakMap();

export const readFields = (fields) => Object.fromEntries(fields.map((field) => [field.name, field[valueKey(field)]]));

export function fillFields(fields, values) {
  for (const field of fields) {
    const value = values[field.name];
    if ("models" in field.dataset) listModels(field, value);
    else if (value !== undefined && field[valueKey(field)] !== value) field[valueKey(field)] = value;
  }
}

/** `check` takes the field's value, and gives what is wrong with it, if anything. */
export const addCheck = (field, check) => checks.set(field, check);

/** Says what is wrong at the first field that has a fault. */
export function isValid(fields) {
  return [...fields].every((field) => {
    field.setCustomValidity(checks.get(field)?.(field.value) || "");
    if (field.checkValidity()) return true;
    field.closest("details")?.setAttribute("open", "");
    return field.reportValidity();
  });
}

/** Ctrl+Enter submits from a text area. With `plainEnter` so does Enter, and Shift+Enter breaks the line. */
export function wireForm(form, plainEnter = false) {
  form.addEventListener("input", ({ target }) => target.setCustomValidity?.(""));
  form.addEventListener("keydown", (event) => {
    const isMessage = plainEnter && !event.shiftKey && !event.target.closest("details");
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("textarea")) return;
    if (!(event.ctrlKey || event.metaKey || isMessage)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  onServer(() => form.querySelectorAll("[data-models]").forEach((picker) => listModels(picker, picker.value)));
}

/** The server's default has no value, so it follows a change of model. A chosen one that is gone stays, and says so. */
function listModels(picker, chosen) {
  const [first = "Default", ...others] = server.models;
  const names = new Map([["", shortName(first)], ...others.map((name) => [name, name])]);
  if (!names.has(chosen)) names.set(chosen, chosen + (server.models.includes(chosen) ? "" : " (not loaded)"));
  const listed = JSON.stringify([...names]);
  if (picker.dataset.models !== listed) {
    picker.dataset.models = listed;
    picker.replaceChildren(...Array.from(names, ([value, name]) => element("option", { value }, name)));
  }
  if (picker.value !== chosen) picker.value = chosen;
}
