// The decision view: questions about one input, and the probability of each label.

import { call } from "./api.js";
import { element, fromTemplate, partsOf } from "./dom.js";
import { addCheck, fillFields, readFields, wireForm } from "./form.js";
import { bar, bars, note, percent, shortName, spread } from "./widgets.js";
import { mountWorkbench } from "./workbench.js";

const EXAMPLES = [
  { type: "predicate", instructions: "Did they enjoy it?" },
  { type: "choice", instructions: "What is the sentiment?", labels: "Negative\nNeutral\nPositive" },
];
const LITTLE_MASS = 0.1;

export function mountDecide(section) {
  const parts = partsOf(section);
  const fields = ["text", "model", "debias"].map((name) => parts.form.elements[name]);
  const fieldsOf = ({ elements: { type, instructions, labels } }) => [type, instructions, labels];
  let shown = null;

  function addQuestion(values) {
    const row = fromTemplate("question").firstElementChild;
    const { type, labels, remove } = row.elements;
    function update() {
      const removed = row.classList.contains("removed");
      for (const field of fieldsOf(row)) field.disabled = removed;
      labels.parentElement.hidden = type.value === "predicate";
      labels.disabled ||= labels.parentElement.hidden;
      remove.textContent = removed ? "Restore" : "Remove";
    }
    fillFields(fieldsOf(row), values);
    addCheck(labels, checkLabels);
    type.addEventListener("change", update);
    // The row keeps its place, so that nothing slides under the pointer and the step can be taken back.
    remove.addEventListener("click", () => {
      row.classList.toggle("removed");
      update();
      bench.noteEdit();
    });
    update();
    return parts.questions.appendChild(row);
  }

  EXAMPLES.forEach(addQuestion);
  wireForm(parts.form);
  parts.add.addEventListener("click", () => {
    addQuestion({}).elements.instructions.focus();
    bench.noteEdit();
  });

  const bench = mountWorkbench(section, {
    read() {
      const rows = parts.questions.querySelectorAll(".question:not(.removed)");
      return { ...readFields(fields), questions: Array.from(rows, (row) => readFields(fieldsOf(row))) };
    },
    fill(form) {
      fillFields(fields, form);
      parts.questions.replaceChildren();
      form.questions.forEach(addQuestion);
    },
    title: (form) => form.text,
    step: decide,
    draw(run) {
      parts.welcome.hidden = run !== null;
      if (run !== shown) parts.answers.replaceChildren(...(run ? resultNodes(run) : []));
      shown = run;
    },
  });
}

async function* decide({ text, model, debias, questions }, _, signal) {
  if (!questions.length) throw new Error("Add a question first.");
  const body = { model: model || undefined, input: text, questions: questions.map(asked), debias };
  const request = { path: "v1/decisions", body };
  yield { result: await call(request, signal), requests: [request], ending: "decided" };
}

const labelsOf = (lines) => lines.split("\n").map((line) => line.trim()).filter(Boolean);

function checkLabels(lines) {
  const labels = labelsOf(lines);
  const twice = labels.find((label, index) => labels.indexOf(label) < index);
  if (twice) return `“${twice}” is there twice, and the labels must differ.`;
  if (labels.length < 2 || labels.length > 255) return "Give from 2 to 255 labels, one on each line.";
}

function asked({ type, instructions, labels }) {
  if (type === "choice") return { type, instructions, choices: labelsOf(labels).map((value) => ({ value })) };
  if (type === "score") return { type, instructions, levels: labelsOf(labels).map((label) => ({ label })) };
  return { type, instructions };
}

function resultNodes({ form, result: { answers, model, debias, system_fingerprint } }) {
  const order = debias ? ", debiased" : "";
  return [
    element("blockquote", {}, form.text),
    ...answers.map((answer, index) => answerNode(form.questions[index], answer)),
    note(`Decided by ${shortName(model)}${order}. Fingerprint ${system_fingerprint}`),
  ];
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
  const advice = answer.label_mass < LITTLE_MASS ? " It wanted to write something else: try other words." : "";
  return element(
    "div",
    { className: "answer stack" },
    spread(element("h2", { dir: "auto" }, instructions), ...(answer.type === "score" ? [note(average(answer))] : [])),
    bars(rows),
    note(`These labels had ${percent(answer.label_mass)} of the model's probability.${advice}`),
  );
}

/** The server counts levels from 0, which is not the scale that the user wrote. */
function average({ score, probabilities: levels }) {
  const areNumbers = levels.every(({ label }) => Number.isFinite(+label));
  if (!areNumbers) return `On average nearest to “${levels[Math.round(score)].label}”`;
  const mean = levels.reduce((sum, { label, probability }) => sum + label * probability, 0);
  return `${mean.toFixed(2)} on a scale of ${levels[0].label} to ${levels.at(-1).label}`;
}
