// The server's model and state, and the box that asks for the API key while the server wants one.

import { apiKey, setApiKey } from "./api.js";
import { partsOf, setText } from "./dom.js";
import { onServer, poll } from "./server.js";
import { shortName } from "./widgets.js";

export function mountHeader() {
  const { model, state, keyForm, keyReason } = partsOf(document);
  const { key } = keyForm.elements;

  onServer(({ status, error }) => {
    const locked = error?.status === 401;
    state.dataset.state = status ? stateOf(status) : locked ? "locked" : "unreachable";
    setText(state, state.dataset.state);
    if (status) setText(model, shortName((model.title = status.model)));
    setText(keyReason, apiKey() ? "The server refused that API key. Try another" : "This server needs an API key");
    const opens = locked && keyForm.hidden;
    if (status || locked) keyForm.hidden = !locked;
    if (opens && document.activeElement === document.body) key.focus(); // but never from someone who is typing
  });

  keyForm.addEventListener("submit", (event) => {
    event.preventDefault();
    setApiKey(key.value.trim());
    key.select();
    poll();
  });
}

function stateOf({ paused, healthy, replicas }) {
  if (paused) return "paused";
  if (healthy) return "serving";
  return replicas.find((replica) => replica.state !== "down")?.state ?? "down";
}
