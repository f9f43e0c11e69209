// Polls the server's status for the header, and asks for the API key when the server wants one.

import { apiKey, call, setApiKey } from "./api.js";
import { partsOf } from "./dom.js";
import { showError } from "./widgets.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;

/** `report` gets {status} or {error} after each poll. */
export function watchServer(report) {
  const { model, state, keyForm, keyReason } = partsOf(document);

  function showState(name) {
    if (state.dataset.state === name) return;
    state.dataset.state = name;
    state.textContent = name;
  }

  function askForKey() {
    keyReason.textContent = apiKey() ? "The server refused that API key. Try another" : "This server needs an API key";
    keyForm.hidden = false;
    keyForm.elements.key.select();
    keyForm.elements.key.focus();
  }

  async function poll() {
    try {
      const status = await call({ path: "status" }, AbortSignal.timeout(PATIENCE_MS));
      if (model.title !== status.model) {
        model.title = status.model;
        model.textContent = status.model.split("/").findLast(Boolean);
      }
      showState(stateOf(status));
      report({ status });
    } catch (error) {
      report({ error });
      showState(error.status === 401 ? "locked" : "unreachable");
      if (error.status === 401) return askForKey(); // polling goes on once there is a key
    }
    setTimeout(pollWhenSeen, POLL_MS);
  }

  function pollWhenSeen() {
    if (document.hidden) document.addEventListener("visibilitychange", pollWhenSeen, { once: true });
    else poll();
  }

  keyForm.addEventListener("submit", (event) => {
    event.preventDefault();
    setApiKey(keyForm.elements.key.value.trim());
    keyForm.hidden = true;
    for (const box of document.querySelectorAll("[role=alert]")) showError(box);
    poll();
  });
  poll();
}

function stateOf({ paused, healthy, replicas }) {
  if (paused) return "paused";
  if (healthy) return "serving";
  return replicas.find((replica) => replica.state !== "down")?.state ?? "down";
}
