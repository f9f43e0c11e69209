// The live view of the replicas and their load.

import { element, partsOf } from "./dom.js";
import { onServer } from "./server.js";
import { bar, bars, figureList, figures, note, showError, spread } from "./widgets.js";

export function mountReplicas(section) {
  const parts = partsOf(section);
  let shown = "";

  onServer(({ status, error }) => {
    const problem = status?.config_problem ? `The last edit of the config was not taken: ${status.config_problem}` : "";
    showError(parts.error, error?.message ?? problem);
    // Drawing again would undo the reader's selection.
    const snapshot = JSON.stringify(status);
    if (snapshot === shown) return;
    shown = snapshot;
    parts.figures.replaceChildren(...(status ? fleetFigures(status) : []));
    parts.replicas.replaceChildren(...(status?.replicas ?? []).map(replicaCard));
  });
}

function fleetFigures({ replicas, open_requests, queued_requests, queued_tokens, weight_version, adapters }) {
  return figures({
    Serving: `${replicas.filter((replica) => replica.state === "serving").length} of ${replicas.length}`,
    "Open requests": open_requests,
    "Queued requests": queued_requests,
    "Queued tokens": queued_tokens,
    "Weight version": weight_version,
    Adapters: adapters.map(({ name }) => name).join(", "),
  });
}

function replicaCard(replica) {
  const { name, state, problem, warning } = replica;
  const meter = (label, used, total) => bar({ label, share: used / total, value: `${used} of ${total}` });
  const meters = [meter("Slots in use", replica.running, replica.slots || 1)];
  if (replica.pages_total) meters.push(meter("KV pages in use", replica.pages_used, replica.pages_total));
  const card = element(
    "article",
    { className: "card stack" },
    spread(element("h2", {}, name), element("span", { className: "state", dataset: { state } }, state)),
    bars(replica.context ? meters : []), // it has no context until it has declared itself
    figureList({
      "In flight": replica.in_flight,
      Waiting: replica.waiting,
      Served: replica.served,
      Preemptions: replica.preemptions,
      Restarts: replica.restarts,
      Context: replica.context || null,
      Fingerprint: replica.fingerprint,
    }),
  );
  if (warning) card.append(note(warning));
  if (problem) card.append(element("p", { className: state === "serving" ? "note" : "error" }, `Last lost: ${problem}`));
  return card;
}
