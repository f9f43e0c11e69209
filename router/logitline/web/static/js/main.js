// Mounts the views, and shows the one that the address names.

import { mountChat } from "./chat.js";
import { mountDecide } from "./decide.js";
import { ignoreSecondClicks, partsOf } from "./dom.js";
import { mountExplorer } from "./explorer.js";
import { mountHeader } from "./header.js";
import { loadHistory } from "./history.js";
import { mountReplicas } from "./replicas.js";
import { poll } from "./server.js";
import { compare, generate, score } from "./steps.js";
import { forgetAll } from "./storage.js";

const views = Object.fromEntries(
  Array.from(document.querySelectorAll("[data-view]"), (section) => [section.dataset.view, section]),
);

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    views[link.hash.slice(1)].hidden = link !== current;
  }
}

partsOf(document).forget.addEventListener("click", async () => {
  if (!confirm("Delete the runs of every view, and this tab's drafts and key?")) return;
  await forgetAll();
  location.reload();
});

await loadHistory();
ignoreSecondClicks();
mountHeader();
mountExplorer(views.generate, generate);
mountChat(views.chat);
mountExplorer(views.score, score);
mountExplorer(views.compare, compare);
mountDecide(views.decide);
mountReplicas(views.replicas);
addEventListener("hashchange", showView);
document.addEventListener("visibilitychange", () => document.hidden || poll());
showView();
poll();
