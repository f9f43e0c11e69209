// How tokens read. The server labels one by its text, by `bytes:\xf0\x9f` or by `token_id:N`. No DOM here.

const BYTES = /^bytes:((?:\\x[0-9a-f]{2})+)$/;
const NO_TEXT = /^token_id:\d+$/;
// The API does not say which tokens are special, so this goes by their usual spelling. It only chooses a style.
const SPECIAL = /^(<[|｜].+[|｜]>|<\/?(s|unk|pad|think)>|\[\/?[A-Z_]{3,}\])$/;
const SHAPELESS = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Variation_Selector}])/u;
const MARKS = { "\n": "↵", "\t": "→", "\r": "CR" };

export const looksSpecial = (label) => SPECIAL.test(label) || NO_TEXT.test(label);

export const isBytes = (label) => BYTES.test(label);

/** Gives a function from each label in turn to the text that it adds. A character goes to its last token. */
export function speller() {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return (label) => decoder.decode(bytesOf(label), { stream: true });
}

export function textOf(tokens) {
  const spell = speller();
  return tokens.map((token) => spell(token.label)).join("");
}

/** Splits a text into {text} and, for characters without a shape, {mark, text}. Of those, only layout is kept. */
export function marked(text) {
  return text.split(SHAPELESS).flatMap((part, index) => {
    if (index % 2 === 0) return part ? [{ text: part }] : [];
    const mark = MARKS[part] ?? `U+${hex(part.codePointAt(0), 4)}`;
    return [{ mark, text: "\n\t".includes(part) ? part : "" }];
  });
}

/** A token on its own, on one line, with its spaces made visible. */
export function nameOf(label) {
  if (isBytes(label)) {
    const digits = Array.from(bytesOf(label), (byte) => hex(byte, 2));
    return `‹${digits.join(" ")}›`.replace("‹20 ", "␣‹");
  }
  return marked(label).map(({ mark, text }) => mark ?? text.replaceAll(" ", "␣")).join("");
}

function bytesOf(label) {
  const escapes = BYTES.exec(label)?.[1];
  if (!escapes) return new TextEncoder().encode(label);
  return Uint8Array.from(escapes.split("\\x").slice(1), (digits) => parseInt(digits, 16));
}

const hex = (value, width) => value.toString(16).toUpperCase().padStart(width, "0");
