// What the page knows of the server, polled every second. No DOM here.

import { call } from "./api.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;

/** After a poll, either `status` or `error` is set. `models` has the default first. */
export const server = { status: null, error: null, models: [] };

const listeners = [];
let polls = 0;
let timer = 0;

export const onServer = (listener) => listeners.push(listener);

export async function poll() {
  clearTimeout(timer);
  const own = ++polls;
  const news = await ask().catch((error) => ({ status: null, error }));
  if (own !== polls) return; // a newer poll may have had another key
  Object.assign(server, news);
  for (const listener of listeners) listener(server);
  timer = setTimeout(() => document.hidden || poll(), POLL_MS);
}

/** Names of the weights that are served at this moment. Ids mean something only under those that made them. */
export async function currentWeights(signal) {
  const { model, replicas } = await call({ path: "status" }, signal);
  const present = replicas.filter(({ state }) => state !== "down" && state !== "starting");
  return present.map(({ fingerprint }) => `${model} ${fingerprint}`);
}

async function ask() {
  const get = (path) => call({ path }, AbortSignal.timeout(PATIENCE_MS));
  const status = await get("status");
  if (!status.healthy) return { status, error: null }; // it may not know its models yet
  const { data } = await get("v1/models");
  const base = data.find((card) => !card.parent); // the other cards without a parent are its aliases
  const models = data.filter((card) => card.parent || card === base).map((card) => card.id);
  return { status, error: null, models };
}
