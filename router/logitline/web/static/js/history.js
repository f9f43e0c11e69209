// The one history of runs, from which every view is drawn. No DOM here.
//
// A run is {id, view, before, title, time, form, requests, result, ending, error}, and never changes: as its reply comes, a
// newer one takes its id. `before` is the run that its view showed when it began, and `form` what made it.

import { loadRuns, loadValue, saveRun, saveValue } from "./storage.js";

const runs = new Map();

export const loadHistory = async () => (await loadRuns()).forEach(record);

export function record(run) {
  runs.set(run.id, Object.freeze(run));
}

/** Resolves once the run would survive a reload. */
export const keep = (id) => saveRun(runs.get(id));

/** Where this tab stands in one view's runs, with what was typed at each and not yet sent. */
export class Trail {
  #view;
  #at;
  #ahead; // the runs that Back has left, the nearest first
  #drafts;

  constructor(view) {
    this.#view = view;
    const [at, ...ahead] = loadValue(view) ?? [];
    this.#at = runs.has(at) ? at : null;
    this.#ahead = ahead.filter((id) => runs.has(id));
    this.#drafts = loadValue(`${view} drafts`) ?? {};
  }

  get run() {
    return runs.get(this.#at) ?? null;
  }

  /** Oldest first. */
  get runs() {
    return [...runs.values()].filter((run) => run.view === this.#view);
  }

  get canGoForward() {
    return this.#ahead.length > 0;
  }

  /** The form as it was left at this run, if that differs from the run's own. */
  get draft() {
    return this.#drafts[this.#at];
  }

  set draft(form) {
    this.#drafts[this.#at] = form;
    saveValue(`${this.#view} drafts`, this.#drafts);
  }

  back() {
    const { id, before } = this.run;
    this.goTo(runs.has(before) ? before : null, [id, ...this.#ahead]);
  }

  forward() {
    this.goTo(this.#ahead[0], this.#ahead.slice(1));
  }

  goTo(id, ahead = []) {
    [this.#at, this.#ahead] = [id, ahead];
    saveValue(this.#view, [id, ...ahead]);
  }
}
