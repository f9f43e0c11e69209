// Calls to the router. A request is {path, body}. Paths are relative, so a proxy may add a prefix.

import { loadValue, saveValue } from "./storage.js";

const SILENT = "The server does not answer. Check that it is still running.";
const END = "data: [DONE]";

/** Its message is fit to show. `status` is 0 if there was no reply. One that `passes` ends when the server is back. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
    this.passes = [0, 401, 502, 503, 504].includes(status);
  }
}

export const apiKey = () => loadValue("key");
export const setApiKey = (key) => saveValue("key", key);
export const urlOf = (path) => new URL(path, document.baseURI).href;

export async function call(request, signal) {
  return (await send(request, signal)).json();
}

/** Yields the chunks of a streamed reply, each read by `parse`, in lists of those that arrived together. */
export async function* stream({ path, body }, signal, parse) {
  const response = await send({ path, body: { ...body, stream: true } }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new ApiError("The connection was lost before the reply ended.");
    const frames = (pending + value).split("\n\n");
    pending = frames.pop();
    const chunks = frames.filter((frame) => frame !== END).map((frame) => parse(frame.slice("data: ".length)));
    const failure = chunks.at(-1)?.error && chunks.pop().error;
    if (chunks.length) yield chunks;
    if (failure) throw new ApiError(failure.message, response.status);
    if (frames.includes(END)) return;
  }
}

async function send({ path, body }, signal) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(urlOf(path), options).catch(() => {
    throw new ApiError(SILENT);
  });
  if (response.ok) return response;
  if (response.status === 401) throw new ApiError("This needs the server's API key. Enter it above.", 401);
  // A proxy's error is no JSON.
  const reply = await response.json().catch(() => null);
  const bare = response.status >= 502 ? SILENT : `The server answered with status ${response.status}.`;
  throw new ApiError(reply?.error?.message ?? bare, response.status);
}
