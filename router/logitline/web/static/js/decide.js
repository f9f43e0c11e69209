// The decision view: questions about one input, and the probability of each label.

import { call } from "./api.js";
import { element, fromTemplate, partsOf } from "./dom.js";
import { mountRequest } from "./request.js";
import { bar, bars, note, percent, spread, submitByKey, taskRunner } from "./widgets.js";

const EXAMPLES = [
  { type: "predicate", instructions: "Did they enjoy it?" },
  { type: "choice", instructions: "What is the sentiment?", labels: "Negative, Neutral, Positive" },
];
const LITTLE_MASS = 0.1;

export function mountDecide(section) {
  const parts = partsOf(section);
  const showRequest = mountRequest(parts.request);
  const tasks = taskRunner(parts.error, () => (parts.submit.textContent = tasks.busy ? "Deciding…" : "Decide"));

  function addQuestion(values) {
    const row = fromTemplate("question").firstElementChild;
    const { type, labels, remove } = row.elements;
    const showLabels = () => (labels.disabled = labels.parentElement.hidden = type.value === "predicate");
    for (const [name, value] of Object.entries(values)) row.elements[name].value = value;
    type.addEventListener("change", showLabels);
    remove.addEventListener("click", () => {
      row.remove();
      parts.add.focus();
    });
    showLabels();
    return parts.questions.appendChild(row);
  }

  EXAMPLES.forEach(addQuestion);
  parts.add.addEventListener("click", () => addQuestion({}).elements.instructions.focus());
  parts.form.addEventListener("submit", (event) => {
    event.preventDefault();
    const questions = Array.from(parts.questions.children, readQuestion);
    const request = { path: "v1/decisions", body: { input: parts.form.elements.text.value, questions } };
    tasks.run(async (signal) => {
      if (!questions.length) throw new Error("Add a question first.");
      const { answers, system_fingerprint } = await call(request, signal);
      const cards = answers.map((answer, index) => answerNode(questions[index], answer));
      parts.answers.replaceChildren(...cards, note(`Fingerprint ${system_fingerprint}`));
      showRequest(request);
    });
  });
  submitByKey(parts.form);
}

function readQuestion({ elements: { type, instructions, labels } }) {
  const question = { type: type.value, instructions: instructions.value };
  const names = labels.value.split(",").map((name) => name.trim()).filter(Boolean);
  if (question.type === "choice") question.choices = names.map((value) => ({ value }));
  if (question.type === "score") question.levels = names.map((label) => ({ label }));
  return question;
}

function answerNode({ instructions }, answer) {
  const options = answer.probabilities ?? [
    { label: "Yes", probability: answer.probability },
    { label: "No", probability: 1 - answer.probability },
  ];
  const best = Math.max(...options.map((option) => option.probability));
  const rows = options.map(({ label, value, probability }) =>
    bar({ label: label ?? value, share: probability, current: probability === best }),
  );
  const score = answer.type === "score" ? [note(`${answer.score.toFixed(2)} on a scale of 0 to ${options.length - 1}`)] : [];
  const advice = answer.label_mass < LITTLE_MASS ? " It wanted to write something else: try other words." : "";
  return element(
    "div",
    { className: "answer stack" },
    spread(element("h2", { dir: "auto" }, instructions), ...score),
    bars(rows),
    note(`These labels had ${percent(answer.label_mass)} of the model's probability.${advice}`),
  );
}
