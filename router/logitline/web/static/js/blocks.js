// Lays passages out as blocks of text. No DOM here.
//
// A block is {kind, heading, text}, and with tokens also {passage, start, end}: which of them follow its text.

import { stretches } from "./passage.js";

const HEADINGS = { system: "System", tool: "Tool result", reasoning: "Reasoning" };

export function blocksOf(passages) {
  const system = passages.at(-1)?.chat?.messages.filter(({ role }) => role === "system") ?? [];
  return [
    ...system.map(messageBlock),
    ...passages.flatMap((passage, index) => [
      ...(passage.asked ?? []).map(messageBlock),
      ...(passage.chat ? partBlocks(passage) : textBlocks(passage)).map((block) => ({ ...block, passage: index })),
    ]),
  ];
}

const messageBlock = ({ role, content }) => ({ kind: role, heading: HEADINGS[role], text: content });

/** The space after a part goes with it, and tokens that the server has not read yet go with the last. */
function partBlocks({ parts, tokens }) {
  let start = 0;
  return (parts.length ? parts : [{ type: "text" }]).map(({ type, name, end }, index) => {
    end = index < parts.length - 1 ? Math.max(start, end) : tokens.length;
    while (tokens[end]?.label.trim() === "") end++;
    const block = { kind: type, heading: type === "tool_call" ? `Call of ${name}` : HEADINGS[type], start, end };
    start = end;
    return block;
  });
}

function textBlocks({ lead, tokens }) {
  const [first] = stretches(tokens);
  const typed = first?.source.typed ? first.tokens.length : 0;
  if (typed === 0 || typed === tokens.length) return [{ kind: "text", text: lead, start: 0, end: tokens.length }];
  return [
    { kind: "text", heading: "Your text", start: 0, end: typed },
    { kind: "written", heading: "The model goes on", start: typed, end: tokens.length },
  ];
}
