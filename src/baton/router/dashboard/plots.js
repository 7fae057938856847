// Three plots of the last minute, with a point for each second.

import { byId, count, duration, element } from "./dom.js";

const TOP = 10;
const BOTTOM = 98;
const LEFT = 50;

const percentiles = (name) => [
  { field: `${name}_p50_s`, label: "Median", tint: "median" },
  { field: `${name}_p99_s`, label: "p99", tint: "tail" },
];

// A plot's headline is its first line's figure for the last ten seconds.
const PLOTS = [
  { title: "Throughput", note: "tokens/s", spell: count, lines: [{ field: "tokens_per_s", label: "Output", tint: "decode" }] },
  { title: "Time to first token", note: "median", spell: duration, lines: percentiles("first_token") },
  { title: "Gap between tokens", note: "median", spell: duration, lines: percentiles("gap") },
];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function roundUp(value) {
  if (!value) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value);
}

function draw(svg, { lines, spell }, seconds) {
  const right = svg.clientWidth;
  const most = roundUp(Math.max(...lines.flatMap(({ field }) => seconds.map((second) => second[field] ?? 0))));
  const x = (index) => LEFT + ((right - LEFT) * index) / (seconds.length - 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / most;
  const label = (left, top, anchor, text) => shape("text", { x: left, y: top, "text-anchor": anchor }, text);

  svg.replaceChildren(label(LEFT, BOTTOM + 16, "start", `${seconds.length} s ago`), label(right, BOTTOM + 16, "end", "now"));
  for (const value of [0, most / 2, most]) {
    svg.append(shape("line", { x1: LEFT, x2: right, y1: y(value), y2: y(value) }));
    svg.append(label(LEFT - 6, y(value) + 4, "end", value ? spell(value) : "0"));
  }
  for (const { field, tint } of [...lines].reverse()) {
    const points = seconds.flatMap((second, index) => (second[field] === null ? [] : [`${x(index)},${y(second[field])}`]));
    if (!points.length) continue;
    const line = `M${points.join("L")}`;
    svg.append(shape("path", { class: tint, d: line }));
    if (lines.length === 1) {
      svg.append(shape("path", { class: `area ${tint}`, d: `${line}V${BOTTOM}H${LEFT}Z` }));
    } else {
      // Only some seconds have a measurement, and the dots say which.
      svg.append(shape("path", { class: `dots ${tint}`, d: points.map((point) => `M${point}h0`).join("") }));
    }
  }
}

const views = PLOTS.map((plot) => {
  const figure = element("span", "");
  const svg = shape("svg", { role: "img", "aria-label": `${plot.title} over the last minute` });
  const legend = element("ul", "legend", ...plot.lines.map((line) => element("li", line.tint, line.label)));
  const heading = element("div", "heading", element("h2", "", plot.title), legend);
  const headline = element("p", "figure", figure, element("small", "", ` ${plot.note}, last 10 s`));
  byId("plots").append(element("div", "card plot", heading, headline, svg));
  return { plot, figure, svg };
});

export function showPlots(lately, seconds) {
  for (const { plot, figure, svg } of views) {
    figure.textContent = plot.spell(lately[plot.lines[0].field]);
    draw(svg, plot, seconds);
  }
}
