// The steps that make and continue passages. No DOM here. The result of such a run is a list of passages: a chat's
// answers, or else one.

import { stream } from "./api.js";
import { cut, idsOf, parseChunk, tokensOf } from "./passage.js";
import { currentWeights } from "./server.js";

// The mode is named because a server's config can change the default.
export const NUMBERS = { logprobs_mode: "raw", return_token_ids: true };

export async function* generate(form, _, signal) {
  yield* grow([{ lead: form.text, tokens: [] }], completion(form.text, form, sampling(form)), signal);
}

export async function* score(form, _, signal) {
  yield* grow([{ context: [], tokens: [] }], completion(form.text, form, { max_tokens: 0, echo: true }), signal);
}

export async function* compare(form, _, signal) {
  const [first, second] = await Promise.all(
    [form.model, form.other].map(async (model) => (await Array.fromAsync(score({ ...form, model }, null, signal))).at(-1)),
  );
  const [[passage], [other]] = [first.result, second.result];
  if (String(idsOf(passage)) !== String(idsOf(other))) throw new Error("The server's model changed meanwhile. Try again.");
  const tokens = passage.tokens.map((token, index) => ({ ...token, other: other.tokens[index] }));
  const ending = first.ending === "scored" ? second.ending : first.ending;
  yield { result: [{ ...passage, tokens }], requests: [...first.requests, ...second.requests], ending };
}

/**
 * Goes on from the end of the last passage, or from `pick`: {index, id}, a token to put in the place of one of its own.
 * It sends ids, since the same text, tokenized again, could give other tokens and so other numbers.
 */
export async function* extend(passages, pick, form, signal) {
  const from = passages.at(-1);
  await checkWeights(from, signal);
  let seed = from.tokens.at(-1)?.source.seed;
  const request = (result, changes) => completion(idsOf(result.at(-1)), form, { ...sampling(form, seed), ...changes });
  if (pick) {
    // Forcing the token makes the server report its rank, and whether it ends the reply.
    const kept = passages.with(-1, cut(from, pick.index));
    const forced = request(kept, { max_tokens: 1, allowed_token_ids: [pick.id] });
    const run = (await Array.fromAsync(grow(kept, forced, signal, { picked: true }))).at(-1);
    const goesOn = run.ending === "length";
    yield goesOn ? { ...run, ending: null } : run;
    if (!goesOn) return;
    passages = run.result;
    seed = run.requests[0].body.seed;
  }
  yield* grow(passages, request(passages), signal);
}

export function sampling({ max_tokens, temperature, top_p, seed }, usualSeed) {
  return { max_tokens: +max_tokens, temperature: +temperature, top_p: +top_p, seed: seed.trim() ? +seed : usualSeed };
}

/** Streams the reply to a request into the last passage. */
export async function* grow(passages, { path, body }, signal, marks = {}) {
  const before = passages.at(-1);
  let { context, weights } = before;
  let added = [];
  let source = null;
  for await (const chunks of stream({ path, body }, signal, parseChunk)) {
    const [{ model, system_fingerprint: fingerprint, seed, prompt_token_ids, choices }] = chunks;
    const { finish_reason, weight_versions } = chunks.at(-1).choices[0];
    const { temperature, top_p, echo } = body;
    weights ??= await currentWeights(signal); // not sooner: the request may have waited for a replica or an update
    context ??= prompt_token_ids ?? choices[0].prompt_token_ids;
    source ??= { model, fingerprint, ...(echo ? { typed: true } : { seed, temperature, top_p }) };
    added = added.concat(chunks.flatMap((chunk) => tokensOf(chunk, echo)).map((token) => ({ ...token, ...marks, source })));
    if (weight_versions && !echo) added = underVersions(added, weight_versions);
    yield {
      result: passages.with(-1, { ...before, context, weights, tokens: before.tokens.concat(added) }),
      requests: [{ path, body: echo ? body : { ...body, seed } }],
      ending: echo && finish_reason === "length" ? "scored" : finish_reason,
    };
  }
}

/** `prompt` is a text or a list of ids. */
function completion(prompt, { model, top }, fields) {
  return { path: "v1/completions", body: { model: model || undefined, prompt, ...fields, logprobs: +top, ...NUMBERS } };
}

/** A reply says at its end if the weights were updated on the way. */
function underVersions(tokens, versions) {
  return versions.flatMap(({ system_fingerprint: fingerprint, start, end }) =>
    tokens.slice(start, end).map((token) => ({ ...token, source: { ...token.source, fingerprint } })),
  );
}

async function checkWeights({ weights }, signal) {
  const current = await currentWeights(signal);
  if (!current.length) throw Object.assign(new Error("No replica is ready yet."), { passes: true });
  if (current.some((name) => weights.includes(name))) return;
  throw new Error("The server's model has changed since this text was made, so it cannot go on from it. Run it again.");
}
