// Generate, Chat, Score and Compare: a form, coloured passages, their numbers, and the ways to go on from them.

import { element, enable, fromTemplate, onPress, partsOf } from "./dom.js";
import { addCheck, fillFields, isValid, readFields, wireForm } from "./form.js";
import { mountInspector } from "./inspector.js";
import { mountPlot } from "./plot.js";
import { mountReader } from "./reader.js";
import { DIFFERENCE, SURPRISE } from "./scales.js";
import { onServer } from "./server.js";
import { nameOf } from "./spelling.js";
import { extend } from "./steps.js";
import { showSummary } from "./summary.js";
import { mountWorkbench } from "./workbench.js";

// What a continuation takes from the run that it continues, whatever the form says by now.
const INPUTS = ["text", "system", "tools", "effort"];

/** `step` is what the form starts. `chat` has Chat's own `extend`, and what it adds to the workbench's view. */
export function mountExplorer(section, step, chat = {}) {
  const compares = section.dataset.view === "compare";
  const scale = compares ? DIFFERENCE : SURPRISE;
  const parts = build(section, scale);
  const fields = [...parts.form.elements].filter((field) => field.name);
  const read = () => ({ ...readFields(fields), ...chat.read?.() });
  let run = null;
  let selected = null; // {passage, index}, both counted from 0
  let pinned = false; // a click or a key chose it, so pointing does not change it

  const choose = {
    point: (place) => pinned || select(place, false),
    pin: (place) => select(place, true),
  };
  const reader = mountReader(parts, choose);
  const plot = mountPlot(parts, scale, choose);
  const inspect = mountInspector(parts, pick);

  function select(place, pins) {
    [selected, pinned] = [place, pins];
    drawSelection();
    reader.reveal(pins);
  }

  function drawSelection() {
    const token = selected && run?.result[selected.passage]?.tokens[selected.index];
    if (!token) [selected, pinned] = [null, false];
    section.classList.toggle("pinned", pinned);
    reader.select(selected);
    plot.select(selected);
    inspect(token, selected?.index);
  }

  function draw(next, busy) {
    // Along a line of continuations, the same place is still the same choice.
    const isRelated = Boolean(next && run) && (next.id === run.id || next.continues === run.id || run.continues === next.id);
    if (!isRelated) selected = null;
    if (next?.result !== run?.result) {
      const passages = next?.result ?? [];
      reader.draw(passages, !isRelated, pinned && isRelated);
      plot.draw(passages);
      showSummary(parts.summary, passages);
      parts.numbers.hidden = !passages.at(-1)?.tokens.length;
    }
    run = next;
    enable(parts.more, !busy && run?.result.length > 0 && !["stop", "tool_calls"].includes(run.ending));
    chat.draw?.(run, busy);
    drawSelection();
  }

  function goOn(title, passages, picked) {
    if (!isValid(fields.filter((field) => !INPUTS.includes(field.name)))) return;
    const { id: continues, form: made } = run;
    const form = { ...read(), ...Object.fromEntries(INPUTS.map((name) => [name, made[name]])), ...chat.unsent };
    bench.start(title, form, async function* (signal) {
      for await (const known of (chat.extend ?? extend)(passages, picked, form, signal)) yield { ...known, continues };
    });
  }

  function pick({ id, label }) {
    select(selected, true);
    const { passage, index } = selected;
    goOn(`“${nameOf(label)}” at ${index + 1}`, run.result.slice(0, passage + 1), { index, id });
  }

  function release() {
    if (parts.inspector.contains(document.activeElement)) reader.focus();
    select(selected, false);
  }

  onPress(parts.more, () => goOn(`More after ${run.result.at(-1).tokens.length} tokens`, run.result, null));
  onPress(parts.close, release);
  parts.scroller.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    parts.inspector.querySelector("button.bar")?.focus();
  });
  section.addEventListener("keydown", ({ key, target }) => {
    if (key === "Escape") target.matches("button.bar") ? reader.focus() : release();
  });
  addCheck(parts.form.elements.seed, (seed) => !Number.isSafeInteger(+seed) && "The seed must be a whole number, or empty.");
  wireForm(parts.form, "unsent" in chat);
  if (compares) offerSecondModel(parts);

  const bench = mountWorkbench(section, {
    unsent: chat.unsent,
    read,
    fill(form, shown) {
      fillFields(fields, form);
      chat.fill?.(form, shown);
    },
    title: (form) => form.text || "Results of tools",
    step,
    draw,
  });
  const nothing = async function* () {
    yield { result: [], requests: [], ending: "cleared" };
  };
  return { ...bench, clear: (title) => run?.result.length && bench.start(title, { ...read(), ...chat.unsent }, nothing) };
}

function offerSecondModel({ form, alone }) {
  const { model, other } = form.elements;
  let hadTwo = false;
  onServer(({ models }) => {
    alone.hidden = models.length !== 1;
    if (!hadTwo && models.length > 1 && !model.value && !other.value) other.value = models[1];
    hadTwo = models.length > 1;
  });
}

/** The section's data attributes hold its words. */
function build(section, scale) {
  const { view, label, action, example, welcome } = section.dataset;
  section.append(fromTemplate("explorer"));
  for (const node of section.querySelectorAll("[data-only]")) node.hidden = !node.dataset.only.split(" ").includes(view);
  const parts = partsOf(section);
  parts.label.textContent = label;
  parts.submit.textContent = action;
  parts.welcome.textContent = welcome;
  parts.form.elements.text.value = example;
  const key = ([level, name]) => element("li", { dataset: { level } }, name);
  parts.legend.append(element("li", {}, scale.title), ...scale.legend.map(key));
  if (view === "chat") parts.reading.after(parts.form);
  return parts;
}
