// Mounts the views, and shows the one that the address names.

import { watchServer } from "./connection.js";
import { mountDecide } from "./decide.js";
import { mountExplorer } from "./explorer.js";
import { MODES } from "./modes.js";
import { mountReplicas } from "./replicas.js";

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

for (const [name, mode] of Object.entries(MODES)) mountExplorer(views[name], mode);
mountDecide(views.decide);
watchServer(mountReplicas(views.replicas));
addEventListener("hashchange", showView);
showView();
