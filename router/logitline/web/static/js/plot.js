// A passage's totals, and its logprobs as bars that hang from zero.

import { SURPRISE_BOUNDS, surprise, totals } from "./passage.js";
import { figures } from "./widgets.js";

const BAR_WIDTH = 0.8; // of a position

export function mountPlot({ numbers, figures: list, chart, floor, count }, onSelect) {
  const shape = (tag) => chart.appendChild(document.createElementNS(chart.namespaceURI, tag));
  const cursor = shape("rect");
  // One path for each colour keeps a text of thousands of tokens quick to draw.
  const paths = Array.from({ length: SURPRISE_BOUNDS.length + 1 }, (_, level) => {
    const path = shape("path");
    path.dataset.surprise = level;
    return path;
  });
  let length = 0;

  function point({ clientX }) {
    const { left, width } = chart.getBoundingClientRect();
    onSelect(Math.max(0, Math.min(length - 1, Math.floor(((clientX - left) / width) * length))));
  }
  chart.addEventListener("pointermove", point);
  chart.addEventListener("pointerdown", point);
  cursor.setAttribute("height", "100%");

  return {
    draw(passage) {
      length = passage?.tokens.length ?? 0;
      numbers.hidden = !length;
      if (!length) return;
      const { tokens } = passage;
      const depth = Math.ceil(tokens.reduce((deepest, { logprob }) => Math.max(deepest, -logprob), 1));
      const outlines = paths.map(() => "");
      tokens.forEach(({ logprob }, index) => {
        if (logprob === null) return;
        outlines[surprise(logprob)] += `M${index + (1 - BAR_WIDTH) / 2} 0h${BAR_WIDTH}V${-logprob}h${-BAR_WIDTH}z`;
      });
      paths.forEach((path, level) => path.setAttribute("d", outlines[level]));
      chart.setAttribute("viewBox", `0 0 ${length} ${depth}`);
      floor.textContent = `−${depth}`;
      count.textContent = length;
      list.replaceChildren(...summary(passage));
    },

    select(index) {
      cursor.setAttribute("x", index ?? 0);
      cursor.setAttribute("width", index === null ? 0 : 1);
    },
  };
}

function summary({ tokens, seed, fingerprint }) {
  const { sum, perplexity } = totals(tokens);
  return figures({
    Perplexity: perplexity?.toFixed(2),
    "Total logprob": sum?.toFixed(3),
    Tokens: tokens.length,
    Seed: seed,
    Fingerprint: fingerprint,
  });
}
