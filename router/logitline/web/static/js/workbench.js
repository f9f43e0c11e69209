// What every view but Replicas does: turns steps into runs, moves through them, and has the current one drawn.
//
// A step is an async generator that takes an abort signal. It yields fields of its run each time that more is known.

import { element, enable, fromTemplate, onPress, partsOf, setText } from "./dom.js";
import { isValid } from "./form.js";
import { keep, record, Trail } from "./history.js";
import { isSame } from "./passage.js";
import { mountRequest } from "./request.js";
import { onServer, poll, server } from "./server.js";
import { showError } from "./widgets.js";

const KEEP_MS = 1000;
const NOT_KEPT = "The browser could not store this run, so a reload loses it.";
const ENDINGS = {
  length: "Reached max tokens",
  stop: "The model ended it",
  tool_calls: "It called a tool",
  abort: "The server aborted it",
  stopped: "You stopped it",
  left: "The page was left",
  failed: "It broke off",
  scored: "Scored",
  decided: "Decided",
};

/**
 * `view` has `read()` and `fill(form, run)` for its form, and `draw(run, busy)` for its result. Submitting starts
 * `step(form, run, signal)` under `title(form)`. The fields in `unsent` are a message: a run that is `sent` empties them,
 * and Back returns them.
 */
export function mountWorkbench(section, view) {
  section.prepend(fromTemplate("history"));
  const parts = partsOf(section);
  const trail = new Trail(section.dataset.view);
  const showRequests = mountRequest(parts.request);
  const unsent = view.unsent ?? {};
  const blank = view.read();
  let task = null; // {id, controller, ended}
  let problem = null; // what went wrong in the last step
  let wasHealthy = false;

  const ownForm = () => (trail.run ? { ...trail.run.form, ...unsent } : blank);
  const setDraft = (form) => (trail.draft = isSame(form, ownForm()) ? undefined : form);

  function draw() {
    const { run } = trail;
    const waiting = task !== null && task.id !== run?.id;
    enable(parts.back, run !== null);
    enable(parts.forward, trail.canGoForward);
    enable(parts.submit, !task);
    enable(parts.stop, task !== null);
    section.dataset.phase = waiting ? "waiting" : task ? "running" : "idle";
    listRuns(parts.runs, trail);
    drawStatus();
    showRequests(run?.requests ?? []);
    view.draw(run, task !== null);
  }

  function drawStatus() {
    const { run } = trail;
    const working = server.status?.paused ? "The server is paused" : "Working…";
    setText(parts.progress, task ? working : (ENDINGS[run?.ending] ?? ""));
    showError(parts.error, problem?.message);
    showError(parts.cause, run?.error && !problem ? `At the time: ${run.error}` : "");
    parts.edited.hidden = !run || task !== null || isSame({ ...view.read(), ...unsent }, ownForm());
  }

  /** Until the step first yields, the run before it stays on screen, so a refusal loses nothing. */
  async function follow(step, { id, controller: { signal } }, title, form) {
    const start = { id, view: section.dataset.view, before: trail.run?.id, title, time: Date.now(), form };
    let run = null;
    let kept = 0;
    let frame = 0;
    try {
      for await (const fields of step(signal)) {
        run = { ...start, ...fields };
        record({ ...run, ending: run.ending ?? "left" }); // which is true if nothing replaces it
        if (trail.run?.id !== id) enter(run);
        cancelAnimationFrame(frame);
        frame = requestAnimationFrame(draw);
        if (Date.now() - kept < KEEP_MS) continue;
        kept = Date.now();
        keep(id).catch(() => {}); // the last attempt reports
      }
    } catch (error) {
      const failure = signal.aborted ? { ending: "stopped" } : { ending: "failed", error: error.message };
      if (run) record({ ...run, ...failure, ending: run.ending ?? failure.ending });
      if (!signal.aborted) problem = error;
      else if (!run) problem = new Error("You stopped it before the server answered.");
      if (error.passes) poll();
    }
    cancelAnimationFrame(frame);
    if (run) await keep(id).catch(() => (problem = new Error(NOT_KEPT)));
    task = null;
    draw();
    if (!parts.error.hidden) parts.error.scrollIntoView({ block: "nearest" });
  }

  /** What is typed goes along to the new run. The one before gets its own form back, with the message if one was sent. */
  function enter({ id, form, sent }) {
    const typed = view.read();
    const message = sent ? Object.keys(unsent) : [];
    const only = (from, names) => Object.fromEntries(names.map((name) => [name, from[name]]));
    setDraft(trail.run ? { ...ownForm(), ...only(form, message) } : form);
    trail.goTo(id);
    const unchanged = message.filter((name) => isSame(typed[name], form[name]));
    setDraft({ ...typed, ...only(unsent, unchanged) });
    if (sent) view.fill(trail.draft ?? ownForm(), trail.run);
  }

  /** A step that is under way is stopped first, and stays in the history as far as it came. */
  async function change(action) {
    while (task) {
      task.controller.abort();
      await task.ended;
    }
    problem = null;
    action();
    draw();
  }

  const move = (go) =>
    change(() => {
      go();
      view.fill(trail.draft ?? ownForm(), trail.run);
    });

  const start = (title, form, step) =>
    change(() => {
      task = { id: `${Date.now()}-${Math.random()}`, controller: new AbortController() };
      task.ended = follow(step, task, title, form);
    });

  function noteEdit() {
    setDraft(view.read());
    drawStatus();
  }

  onPress(parts.back, () => move(() => trail.run && trail.back()));
  onPress(parts.forward, () => move(() => trail.canGoForward && trail.forward()));
  onPress(parts.stop, () => task.controller.abort());
  parts.runs.addEventListener("change", ({ target: { value } }) => move(() => trail.goTo(value)));
  parts.form.addEventListener("input", noteEdit);
  parts.form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (task || !isValid(parts.form.elements)) return;
    const form = view.read();
    start(view.title(form), form, (signal) => view.step(form, trail.run, signal));
  });
  onServer(({ status }) => {
    if (problem?.passes && status?.healthy && !wasHealthy) problem = null;
    wasHealthy = status?.healthy;
    drawStatus();
  });

  move(() => {});
  return { start, noteEdit };
}

function listRuns(list, { runs, run: current }) {
  if (list.length !== runs.length + 1) {
    const option = ({ id, title }, index) => element("option", { value: id }, `${index + 1}. ${title.slice(0, 80)}`);
    const count = runs.length ? `Earlier runs: ${runs.length}` : "No runs yet";
    list.replaceChildren(element("option", { value: "", disabled: true }, count), ...runs.map(option).reverse());
  }
  if (list.value !== current?.id) list.value = current?.id ?? "";
}
