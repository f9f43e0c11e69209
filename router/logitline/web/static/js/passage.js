// A passage is one text of scored tokens, with what came before them. No DOM here, and nothing changes in place.
//
// A passage is {lead, context, tokens, weights}: the prompt as text and as ids, and the names of the weights that it began
// under. An answer also has `chat`, the request's messages and tools, and the `parts` that the server reads in its tokens.
//
// A token is {id, label, logprob, rank, alternatives: [{id, label, logprob}], source, picked}. The first of a scored text
// has a null logprob. In a comparison, `other` is the same token under the second model.
//
// A source is what made a token: {model, fingerprint} and either {typed: true} or {seed, temperature, top_p}.

export const idsOf = ({ context, tokens }) => [...context, ...tokens.map((token) => token.id)];

/** Its first `count` tokens. */
export function cut(passage, count) {
  const parts = passage.parts?.filter((_, index, all) => (all[index - 1]?.end ?? 0) <= count);
  return { ...passage, tokens: passage.tokens.slice(0, count), parts };
}

export const isSame = (a, b) => a === b || JSON.stringify(a) === JSON.stringify(b);

/** Splits tokens wherever their source changes, into {source, start, tokens}. */
export function stretches(tokens) {
  const found = [];
  tokens.forEach((token, start) => {
    const last = found.at(-1);
    if (last && isSame(tokens[start - 1].source, token.source)) last.tokens.push(token);
    else found.push({ source: token.source, start, tokens: [token] });
  });
  return found;
}

export function totals(tokens) {
  const scored = tokens.filter((token) => token.logprob !== null);
  if (!scored.length) return {};
  const sum = scored.reduce((total, token) => total + token.logprob, 0);
  return { sum, perplexity: Math.exp(-sum / scored.length) };
}

// A completion's alternatives are keyed by text, in the order of their ids, and JavaScript moves keys such as "7" to the
// front. So those get a prefix while they are parsed: half a surrogate pair, which no token's label can hold.
const KEEPS_PLACE = "\ud800";
export const parseChunk = (json) => JSON.parse(json.replace(/([{,]")(?=\d+":)/g, `$1${KEEPS_PLACE}`));

/** The tokens in a chunk of a completion or a chat. */
export function tokensOf({ choices: [choice] }, echo) {
  if (!choice.logprobs) return [];
  return choice.delta ? chatTokens(choice) : completionTokens(choice, echo);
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
