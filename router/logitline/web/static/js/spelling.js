// How tokens read. The server labels one by its text, by `bytes:\xf0\x9f` or by `token_id:N`. No DOM here.

const BYTES = /^bytes:((?:\\x[0-9a-f]{2})+)$/;
const NO_TEXT = /^token_id:\d+$/;
// The API does not say which tokens are special, so this goes by their usual spelling. It only chooses a style.
const SPECIAL = /^(<[|｜].+[|｜]>|<\/?(s|unk|pad|think|tool_call)>|\[\/?[A-Z_]{3,}\])$/;
const SHAPELESS = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Variation_Selector}]/u;
const MARKS = { "\n": "↵", "\t": "→", "\r": "CR" };
const GRAPHEMES = new Intl.Segmenter();
const ENCODER = new TextEncoder();

export const looksSpecial = (label) => SPECIAL.test(label) || NO_TEXT.test(label);

export const isBytes = (label) => BYTES.test(label);

/** The text that each token adds. What reads as one character, such as a joined emoji, goes whole to its last token. */
export function spell(tokens) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const pieces = tokens.map(({ label }) => decoder.decode(bytesOf(label), { stream: true }));
  const text = pieces.join("");
  const characters = GRAPHEMES.segment(text);
  let [start, end] = [0, 0];
  return pieces.map((piece) => {
    end += piece.length;
    const mayBeJoined = end < text.length && !/^[ -~]{2}$/.test(text.slice(end - 1, end + 1));
    const from = start;
    start = mayBeJoined ? characters.containing(end).index : end;
    return text.slice(from, start);
  });
}

/** Splits a text into {text} and, for what has no shape, {mark, text}. A joiner within an emoji has the emoji's shape. */
export function marked(text) {
  if (!SHAPELESS.test(text)) return text ? [{ text }] : [];
  return Array.from(GRAPHEMES.segment(text)).flatMap(({ segment }) => {
    const points = [...segment];
    if (!points.every((point) => SHAPELESS.test(point))) return { text: segment };
    return points.map((text) => ({ mark: markOf(text), text }));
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
  if (!escapes) return ENCODER.encode(label);
  return Uint8Array.from(escapes.split("\\x").slice(1), (digits) => parseInt(digits, 16));
}

const markOf = (point) => MARKS[point] ?? `U+${hex(point.codePointAt(0), 4)}`;

const hex = (value, width) => value.toString(16).toUpperCase().padStart(width, "0");
