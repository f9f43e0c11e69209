// The values of the last passage's tokens, as bars from zero.

import { stretches } from "./passage.js";

const BAR_WIDTH = 0.8; // of a column
const COLUMN_PIXELS = 3; // a narrower bar would fade

/** `choose` has `point` and `pin`, which take a place: {passage, index}. */
export function mountPlot({ chart, ceiling, floor, axis, count }, scale, choose) {
  const shape = (tag) => chart.appendChild(document.createElementNS(chart.namespaceURI, tag));
  const cursor = shape("rect");
  // One path for each colour keeps a text of thousands of tokens quick to draw.
  const paths = new Map(scale.legend.map(([level]) => [level, shape("path")]));
  const seams = shape("path");
  let passages = [];
  let values = [];
  let columns = []; // the index of the token that each shows
  let selected = null;

  const columnOf = (index) => Math.floor((index * columns.length) / values.length);

  function draw() {
    const tokens = passages.at(-1)?.tokens ?? [];
    values = tokens.map(scale.value);
    // Where tokens have to share a column, it shows the one that is furthest from zero.
    columns = Array(Math.min(values.length, Math.floor(chart.clientWidth / COLUMN_PIXELS))).fill(null);
    if (!columns.length) return;
    values.forEach((value, index) => {
      const held = columns[columnOf(index)];
      if (held === null || Math.abs(value) > Math.abs(values[held])) columns[columnOf(index)] = index;
    });
    const reach = (sign) => Math.ceil(values.reduce((most, value) => Math.max(most, sign * value), 0));
    const [top, depth] = [reach(1), Math.max(reach(-1), 1)];
    const outlines = {};
    columns.forEach((index, x) => {
      const value = values[index];
      if (value === null) return;
      outlines[scale.level(value)] ??= "";
      outlines[scale.level(value)] += `M${x + (1 - BAR_WIDTH) / 2} ${top}h${BAR_WIDTH}v${-value}h${-BAR_WIDTH}z`;
    });
    for (const [level, path] of paths) path.setAttribute("d", outlines[level] ?? "");
    const borders = stretches(tokens).slice(1).map(({ start }) => `M${columnOf(start)} 0V${top + depth}`);
    seams.setAttribute("d", borders.join("") + (top ? `M0 ${top}H${columns.length}` : ""));
    chart.setAttribute("viewBox", `0 0 ${columns.length} ${top + depth}`);
    ceiling.textContent = top ? `+${top}` : 0;
    floor.textContent = `−${depth}`;
    count.textContent = values.length;
    drawCursor();
  }

  function drawCursor() {
    const isHere = selected?.passage === passages.length - 1 && columns.length > 0;
    cursor.setAttribute("x", isHere ? columnOf(selected.index) : 0);
    cursor.setAttribute("width", isHere ? 1 : 0);
  }

  function placeAt({ clientX }) {
    const { left, width } = chart.getBoundingClientRect();
    const x = Math.max(0, Math.min(columns.length - 1, Math.floor(((clientX - left) / width) * columns.length)));
    return { passage: passages.length - 1, index: columns[x] };
  }

  for (const [level, path] of paths) path.dataset.level = level;
  cursor.setAttribute("height", "100%");
  chart.ariaLabel = axis.textContent = scale.axis;
  chart.addEventListener("pointermove", (event) => choose.point(placeAt(event)));
  chart.addEventListener("click", (event) => choose.pin(placeAt(event)));
  // Not at once: the axis that is drawn may change the chart's width again.
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(chart);

  return {
    draw(next) {
      passages = next;
      draw();
    },
    select(place) {
      selected = place;
      drawCursor();
    },
  };
}
