// The last passage's totals: a row for each stretch of tokens, with what made it.

import { element } from "./dom.js";
import { stretches, totals } from "./passage.js";
import { figureList, shortName, signed } from "./widgets.js";

export function showSummary(box, passages) {
  const tokens = passages.at(-1)?.tokens ?? [];
  const written = passages.length > 1 ? "The last answer," : "Written";
  box.replaceChildren(...(tokens[0]?.other ? compared(tokens) : inStretches(tokens, written)));
}

function inStretches(all, written) {
  return stretches(all).map(({ source, start, tokens }) => {
    const range = tokens.length < all.length ? `, tokens ${start + 1} to ${start + tokens.length}` : "";
    return row(`${source.typed ? "Your text, scored" : written} by ${shortName(source.model)}${range}`, tokens);
  });
}

function compared(first) {
  const second = first.map((token) => token.other);
  const [a, b] = [totals(first).sum, totals(second).sum];
  const name = ([{ source }]) => shortName(source.model);
  const difference = a === undefined || b === undefined ? null : signed(b - a, 3);
  return [row(`A: ${name(first)}`, first), row(`B: ${name(second)}`, second, { "B minus A": difference })];
}

function row(heading, tokens, more) {
  const { sum, perplexity } = totals(tokens);
  const { seed, temperature, top_p, fingerprint } = tokens[0].source;
  const figures = figureList({
    Perplexity: perplexity?.toFixed(2),
    "Total logprob": sum?.toFixed(3),
    Tokens: tokens.length,
    Seed: seed,
    Temperature: temperature,
    "Top-p": top_p,
    Fingerprint: fingerprint,
    ...more,
  });
  return element("div", { className: "stretch" }, element("h3", {}, heading), figures);
}
