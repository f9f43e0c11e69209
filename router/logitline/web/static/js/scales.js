// How a token's numbers become a colour and a bar. No DOM here.

/** The least probability of each level but the last. */
const BOUNDS = [0.5, 0.2, 0.05, 0.01];
/** The least ratio of two probabilities for each level on either side of "alike". */
const RATIOS = [1.2, 2, 10];

export const SURPRISE = {
  title: "Probability",
  axis: "Logprob by position",
  value: (token) => token.logprob,
  level: (logprob) => `s${BOUNDS.filter((bound) => Math.exp(logprob) < bound).length}`,
  legend: [...BOUNDS.map((bound) => `≥${100 * bound}%`), `<${100 * BOUNDS.at(-1)}%`].map((name, at) => [`s${at}`, name]),
};

export const DIFFERENCE = {
  title: "Likelier under",
  axis: "Logprob of B minus A",
  value: ({ logprob, other }) => (logprob === null || other.logprob === null ? null : other.logprob - logprob),
  level(difference) {
    const steps = RATIOS.filter((ratio) => Math.exp(Math.abs(difference)) >= ratio).length;
    return steps ? `${difference > 0 ? "b" : "a"}${steps}` : "alike";
  },
  legend: [
    ...RATIOS.map((ratio, at) => [`a${at + 1}`, `A ${ratio}×`]).reverse(),
    ["alike", "alike"],
    ...RATIOS.map((ratio, at) => [`b${at + 1}`, `B ${ratio}×`]),
  ],
};

/** Null for a token without numbers. */
export function levelOf(token) {
  const scale = token.other ? DIFFERENCE : SURPRISE;
  const value = scale.value(token);
  return value === null ? null : scale.level(value);
}
