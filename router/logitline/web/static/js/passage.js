// A passage is what one view shows: scored tokens and what came before them. No DOM here.
//
// A token is {id, label, logprob, rank, alternatives: [{id, label, logprob}], picked}.
// The first token of a scored text has a null logprob.

/** The least probability of each level of surprise but the last. */
export const SURPRISE_BOUNDS = [0.5, 0.2, 0.05, 0.01];

/** `lead` is the prompt as text, `turns` the chat so far, and `context` the ids of either. */
export function newPassage({ lead = "", turns = [], context = null } = {}) {
  return { lead, turns, context, tokens: [], request: null, seed: null, fingerprint: null, ending: null };
}

/** A copy with only the first `count` tokens. */
export const cut = (passage, count) => ({ ...passage, tokens: passage.tokens.slice(0, count) });

export const idsOf = (passage) => [...passage.context, ...passage.tokens.map((token) => token.id)];

// A completion's alternatives are keyed by text, in the order of their ids, and JavaScript moves keys such as "7" to the
// front. So those get a prefix while they are parsed: half a surrogate pair, which no token's label can hold.
const KEEPS_PLACE = "\ud800";
export const parseChunk = (json) => JSON.parse(json.replace(/([{,]")(?=\d+":)/g, `$1${KEEPS_PLACE}`));

/** Adds a chunk of a completion or a chat. */
export function absorb(passage, request, chunk) {
  const [choice] = chunk.choices;
  const sampled = request.body.max_tokens > 0;
  passage.context ??= chunk.prompt_token_ids ?? choice.prompt_token_ids;
  passage.seed = sampled ? chunk.seed : null;
  passage.request = sampled ? { ...request, body: { ...request.body, seed: chunk.seed } } : request;
  passage.fingerprint = chunk.system_fingerprint;
  passage.ending = sampled ? choice.finish_reason : "scored";
  if (!choice.logprobs) return;
  for (const token of choice.delta ? chatTokens(choice) : completionTokens(choice, request.body.echo)) {
    passage.tokens.push(token);
  }
}

export function surprise(logprob) {
  return SURPRISE_BOUNDS.filter((bound) => Math.exp(logprob) < bound).length;
}

export function totals(tokens) {
  const scored = tokens.filter((token) => token.logprob !== null);
  if (!scored.length) return {};
  const sum = scored.reduce((total, token) => total + token.logprob, 0);
  return { sum, perplexity: Math.exp(-sum / scored.length) };
}

function chatTokens({ logprobs }) {
  const entry = ({ id, token, logprob }) => ({ id, label: token, logprob });
  return logprobs.content.map((token) => {
    const top = token.top_logprobs;
    const alternatives = top.some((other) => other.id === token.id) ? top : [...top, token];
    return { ...entry(token), rank: token.rank, alternatives: alternatives.map(entry) };
  });
}

function completionTokens({ logprobs, token_ids, prompt_token_ids }, echo) {
  const ids = echo && prompt_token_ids ? [...prompt_token_ids, ...token_ids] : token_ids;
  return ids.map((id, index) => ({
    id,
    label: logprobs.tokens[index],
    logprob: logprobs.token_logprobs[index],
    rank: logprobs.ranks[index],
    alternatives: Object.entries(logprobs.top_logprobs[index] ?? {}).map(([key, logprob], place) => ({
      id: logprobs.top_token_ids[index][place],
      label: key.startsWith(KEEPS_PLACE) ? key.slice(1) : key,
      logprob,
    })),
  }));
}
