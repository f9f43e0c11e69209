// Chat: an explorer whose passages are answers, with reasoning, tool calls, and a field for each call's result.

import { call } from "./api.js";
import { element, partsOf, setChildren } from "./dom.js";
import { mountExplorer } from "./explorer.js";
import { addCheck } from "./form.js";
import { spell } from "./spelling.js";
import { extend, grow, NUMBERS, sampling } from "./steps.js";

const READ_MS = 300;
const EXAMPLE_TOOL = {
  name: "temperature",
  description: "The temperature in a city, in °C",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

export function mountChat(section) {
  const results = new Map(); // the field for each call that waits, by the call's id
  let parts = null;

  function showCalls(run, busy) {
    parts ??= partsOf(section);
    const isGrowing = busy && run?.ending === "left";
    const waiting = isGrowing ? [] : waitingCalls(run?.result.at(-1));
    for (const id of results.keys()) if (!waiting.some((each) => each.id === id)) results.delete(id);
    for (const each of waiting) if (!results.has(each.id)) results.set(each.id, resultField(each));
    setChildren(parts.results, [...results.values()]);
    parts.form.elements.text.required = !waiting.length;
  }

  const bench = mountExplorer(section, answer, {
    unsent: { text: "", results: {} },
    extend: (passages, pick, form, signal) => withParts(extend(passages, pick, form, signal), signal),
    read() {
      const typed = Array.from(results, ([id, field]) => [id, field.control.value]);
      return { results: Object.fromEntries(typed.filter(([, text]) => text)) };
    },
    fill(form, run) {
      showCalls(run);
      for (const [id, field] of results) field.control.value = form.results[id] ?? "";
    },
    draw: showCalls,
  });

  const { form, clear, exampleTool } = partsOf(section);
  const { text, tools } = form.elements;
  addCheck(tools, (json) => {
    try {
      toolsOf(json);
    } catch (error) {
      return `Tools must be a JSON list of functions, each with a name. ${error.message}`;
    }
  });
  exampleTool.addEventListener("click", () => {
    tools.value ||= JSON.stringify([EXAMPLE_TOOL]);
    bench.noteEdit();
  });
  clear.addEventListener("click", () => {
    bench.clear("New chat");
    text.focus();
  });
}

async function* answer(form, run, signal) {
  const { has_chat_template } = await call({ path: "model_info" }, signal);
  if (!has_chat_template) throw new Error("This model has no chat template, so it cannot chat. Use Generate instead.");
  const earlier = run?.result ?? [];
  const last = earlier.at(-1);
  const asked = [
    ...waitingCalls(last).map(({ id }) => ({ role: "tool", tool_call_id: id, content: form.results[id] ?? "" })),
    ...(form.text ? [{ role: "user", content: form.text }] : []),
  ];
  const messages = [
    ...(form.system ? [{ role: "system", content: form.system }] : []),
    ...earlier.flatMap((passage) => [...passage.asked, messageOf(passage)]),
    ...asked,
  ];
  const chat = { messages, tools: toolsOf(form.tools), reasoning_effort: form.effort || undefined };
  const numbers = { logprobs: true, top_logprobs: +form.top, ...NUMBERS };
  const body = { model: form.model || undefined, ...chat, ...sampling(form), ...numbers };
  const passages = [...earlier, { asked, chat, tokens: [], parts: [] }];
  for await (const fields of withParts(grow(passages, { path: "v1/chat/completions", body }, signal), signal)) {
    yield { ...fields, sent: true };
  }
}

/** The server reads the parts from the ids, since an answer that went on from an alternative came as a plain completion. */
async function* withParts(step, signal) {
  let latest = null;
  let parts = null;
  let due = 0;
  const current = () => {
    const passage = { ...latest.result.at(-1), ...(parts && { parts }) };
    const ending = latest.ending === "stop" && waitingCalls(passage).length ? "tool_calls" : latest.ending;
    return { ...latest, result: latest.result.with(-1, passage), ending };
  };
  async function read(signal) {
    const { chat, tokens } = latest.result.at(-1);
    const start = performance.now();
    const body = { ...chat, tokens: tokens.map((token) => token.id) };
    // An answer that cannot be read still has its tokens, and `messageOf` does without.
    ({ parts } = await call({ path: "detokenize", body }, signal).catch(() => ({ parts })));
    due = performance.now() + READ_MS + 10 * (performance.now() - start); // a long answer is read more rarely
  }
  try {
    for await (latest of step) {
      if (latest.ending || performance.now() > due) await read(signal);
      yield current();
    }
  } finally {
    if (latest && !isRead(current().result.at(-1))) {
      await read(AbortSignal.timeout(10 * READ_MS)); // it was stopped, or broke off
      yield current();
    }
  }
}

/** An answer, as the next request's history has it. */
function messageOf({ parts, tokens }) {
  const joined = (type) => parts.flatMap((part) => (part.type === type ? [part.text] : [])).join("");
  if (!isRead({ parts, tokens })) return { role: "assistant", content: spell(tokens).join("") };
  const calls = waitingCalls({ parts, tokens }).map(({ id, name, arguments: json }) => ({
    id,
    type: "function",
    function: { name, arguments: json },
  }));
  const reasoning = joined("reasoning") || undefined;
  return { role: "assistant", content: joined("text"), reasoning, tool_calls: calls.length ? calls : undefined };
}

const isRead = ({ parts, tokens }) => parts.at(-1)?.end === tokens.length;

function waitingCalls(passage) {
  return passage && isRead(passage) ? passage.parts.filter(({ type }) => type === "tool_call") : [];
}

/** Takes functions bare, or wrapped as OpenAI's API has them. */
function toolsOf(json) {
  if (!json.trim()) return undefined;
  const tools = [JSON.parse(json)].flat().map((tool) => (tool?.function ? tool : { type: "function", function: tool }));
  if (!tools.every((tool) => tool.function?.name)) throw new Error("One has none.");
  return tools;
}

function resultField({ name, arguments: json }) {
  const box = element("textarea", { rows: 1, required: true });
  return element("label", { className: "field" }, element("span", {}, `Result of ${name} ${json}`), box);
}
