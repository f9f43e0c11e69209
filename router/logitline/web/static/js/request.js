// The panel that shows the last request as curl or Python.

import { apiKey, urlOf } from "./api.js";
import { fromTemplate, partsOf } from "./dom.js";
import * as snippets from "./snippets.js";

const COPIED_MS = 1500;

/** Gives a function that shows a request, or hides the panel if there is none. */
export function mountRequest(panel) {
  panel.append(fromTemplate("request"));
  const parts = partsOf(panel);
  let request = null;
  let language = "curl";

  function show(next) {
    request = next;
    panel.hidden = !request;
    if (!request) return;
    const code = snippets[language](urlOf(request.path), request.body, apiKey() !== null);
    if (parts.code.textContent !== code) parts.code.textContent = code;
  }

  const languages = Object.keys(snippets);
  for (const name of languages) {
    parts[name].addEventListener("click", () => {
      language = name;
      for (const other of languages) parts[other].ariaPressed = String(other === name);
      show(request);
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
