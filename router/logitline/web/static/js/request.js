// The panel that shows a run's requests as curl or Python.

import { apiKey, urlOf } from "./api.js";
import { fromTemplate, partsOf, setText } from "./dom.js";
import * as snippets from "./snippets.js";

const COPIED_MS = 1500;

/** Gives a function that shows requests, or hides the panel if there are none. */
export function mountRequest(panel) {
  panel.append(fromTemplate("request"));
  const parts = partsOf(panel);
  let requests = [];
  let language = "curl";

  function show(next) {
    requests = next;
    panel.hidden = !requests.length;
    const asSent = (body) => JSON.parse(JSON.stringify(body)); // without the fields that are undefined
    const programs = requests.map(({ path, body }) => snippets[language](urlOf(path), asSent(body), apiKey() !== null));
    setText(parts.code, programs.join("\n\n"));
  }

  const languages = Object.keys(snippets);
  for (const name of languages) {
    parts[name].addEventListener("click", () => {
      language = name;
      for (const other of languages) parts[other].ariaPressed = String(other === name);
      show(requests);
    });
  }

  parts.copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(parts.code.textContent);
      parts.copy.textContent = "Copied";
    } catch {
      // Over plain HTTP, browsers give the clipboard only to localhost.
      getSelection().selectAllChildren(parts.code);
      parts.copy.textContent = "Press Ctrl+C";
    }
    setTimeout(() => (parts.copy.textContent = "Copy"), COPIED_MS);
  });

  return show;
}
