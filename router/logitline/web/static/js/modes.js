// What sets Generate, Chat and Score apart. `start` gives a request, and the empty passage that its reply fills.

import { newPassage } from "./passage.js";
import { textOf } from "./spelling.js";

// The mode is named because a server's config can change the default.
const NUMBERS = { logprobs_mode: "raw", return_token_ids: true };

export const MODES = {
  generate: {
    label: "Prompt",
    action: "Generate",
    example: "The lighthouse keeper opened the door and",
    welcome: "The model's tokens appear here as they come, coloured by how much each one surprised it.",
    start: (settings) => ({
      request: completion(settings.text, settings),
      passage: newPassage({ lead: settings.text }),
    }),
  },

  chat: {
    label: "Message",
    action: "Send",
    example: "Why is the sky blue?",
    welcome: "Ask something. Each token of the latest answer is coloured by how much it surprised the model.",
    converses: true,
    start(settings, previous) {
      const turns = [...history(previous), { role: "user", content: settings.text }];
      const messages = settings.system ? [{ role: "system", content: settings.system }, ...turns] : turns;
      const body = { messages, ...settings.sampling, logprobs: true, top_logprobs: settings.top, ...NUMBERS };
      return { request: { path: "v1/chat/completions", body }, passage: newPassage({ turns }) };
    },
  },

  score: {
    label: "Text",
    action: "Score",
    example: "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is spaghetti.",
    welcome: "Paste a text to see which of its tokens the model did not expect, and what it expected instead.",
    start: ({ text, top }) => ({
      request: completion(text, { top, sampling: { max_tokens: 0, echo: true } }),
      passage: newPassage({ context: [] }),
    }),
  },
};

/** `prompt` is a text or a list of ids. */
export function completion(prompt, { sampling, top }) {
  return { path: "v1/completions", body: { prompt, ...sampling, logprobs: top, ...NUMBERS } };
}

function history(passage) {
  if (!passage) return [];
  // The chat template writes the end of a turn itself.
  const tokens = passage.ending === "stop" ? passage.tokens.slice(0, -1) : passage.tokens;
  return [...passage.turns, { role: "assistant", content: textOf(tokens) }];
}
