// Generate, Chat and Score: sends the form, follows the reply, and continues from a chosen alternative.

import { stream } from "./api.js";
import { fromTemplate, partsOf } from "./dom.js";
import { showInspector } from "./inspector.js";
import { completion } from "./modes.js";
import { absorb, cut, idsOf, parseChunk } from "./passage.js";
import { mountPlot } from "./plot.js";
import { mountReader } from "./reader.js";
import { mountRequest } from "./request.js";
import { submitByKey, taskRunner } from "./widgets.js";

const ENDINGS = { length: "Reached max tokens", stop: "The model ended it", abort: "Aborted", scored: "Scored" };

export function mountExplorer(section, mode) {
  const parts = build(section, mode);
  const fields = parts.form.elements;
  const earlier = []; // for Back
  let passage = null;

  const tasks = taskRunner(parts.error, showProgress);
  const reader = mountReader(parts, select);
  const plot = mountPlot(parts, select);
  const showRequest = mountRequest(parts.request);

  function select(index) {
    reader.select(index);
    plot.select(index);
    showInspector(parts.inspector, passage?.tokens[index], index, (id, byKey) => branch(index, id, byKey));
  }

  function show(next) {
    if (next !== passage) {
      passage = next;
      reader.reset(passage);
      select(null);
    }
    reader.extend();
    plot.draw(passage);
    showRequest(passage?.request);
    showProgress();
  }

  function showProgress() {
    const progress = tasks.busy ? "Working…" : passage ? (ENDINGS[passage.ending] ?? "Cut short") : "";
    if (parts.progress.textContent !== progress) parts.progress.textContent = progress;
    parts.stop.hidden = !tasks.busy;
    parts.back.hidden = !earlier.length;
    parts.more.hidden = tasks.busy || !passage || passage.ending === "stop";
  }

  /** What is on screen stays until the first chunk comes, so a refused request loses nothing. */
  async function follow(next, request, signal, onShown) {
    for await (const chunks of stream(request, signal, parseChunk)) {
      for (const chunk of chunks) absorb(next, request, chunk);
      const fresh = next !== passage;
      if (fresh && passage) earlier.push(passage);
      show(next);
      if (fresh) onShown?.();
    }
  }

  /** By ids: the same text, tokenized again, could give other tokens and so other numbers. */
  function continuation(from, changes = {}) {
    const { sampling, top } = readSettings(fields);
    const seed = sampling.seed ?? from.seed ?? undefined;
    return completion(idsOf(from), { top, sampling: { ...sampling, seed, ...changes } });
  }

  function branch(index, id, byKey) {
    if (!settingsAreValid(fields)) return;
    const next = cut(passage, index);
    tasks.run(async (signal) => {
      // Forcing the token makes the server report its rank, and whether it ends the reply.
      await follow(next, continuation(next, { max_tokens: 1, allowed_token_ids: [id] }), signal);
      next.tokens[index].picked = true;
      reader.markPicked(index);
      select(index);
      if (byKey) reader.focus();
      if (next.ending === "length") await follow(next, continuation(next), signal);
    });
  }

  parts.form.addEventListener("submit", (event) => {
    event.preventDefault();
    const settings = readSettings(fields);
    const { request, passage: next } = mode.start(settings, passage);
    const clearSent = () => {
      if (mode.converses && fields.text.value === settings.text) fields.text.value = "";
    };
    tasks.run((signal) => follow(next, request, signal, clearSent));
  });
  submitByKey(parts.form, mode.converses);

  parts.stop.addEventListener("click", () => {
    tasks.stop();
    parts.submit.focus();
  });
  parts.more.addEventListener("click", () => {
    if (settingsAreValid(fields)) tasks.run((signal) => follow(passage, continuation(passage), signal));
  });
  parts.back.addEventListener("click", () => tasks.run(() => show(earlier.pop())));
  parts.clear.addEventListener("click", () => {
    if (passage) earlier.push(passage);
    tasks.run(() => show(null));
    fields.text.focus();
  });

  parts.tokens.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    parts.inspector.querySelector("button")?.focus();
  });
  parts.inspector.addEventListener("keydown", (event) => event.key === "Escape" && reader.focus());

  select(null);
}

function build(section, mode) {
  section.append(fromTemplate("explorer"));
  for (const node of section.querySelectorAll("[data-only]")) {
    node.hidden = !node.dataset.only.split(" ").includes(section.dataset.view);
  }
  const parts = partsOf(section);
  parts.label.textContent = mode.label;
  parts.submit.textContent = mode.action;
  parts.welcome.textContent = mode.welcome;
  parts.form.elements.text.value = mode.example;
  if (mode.converses) parts.inspector.after(parts.form, parts.error);
  return parts;
}

/** Continuing submits no form, so nothing else checks them. */
const settingsAreValid = (fields) => [...fields].every((field) => field.type !== "number" || field.reportValidity());

function readSettings({ text, system, max_tokens, temperature, top_p, seed, top }) {
  return {
    text: text.value,
    system: system.value,
    top: top.valueAsNumber,
    sampling: {
      max_tokens: max_tokens.valueAsNumber,
      temperature: temperature.valueAsNumber,
      top_p: top_p.valueAsNumber,
      seed: seed.value ? seed.valueAsNumber : undefined,
    },
  };
}
