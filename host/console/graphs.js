// The live graphs. Each plot stretches to fit, and its labels are HTML so that they do not.

import { h, render } from "./dom.js";
import { age, compact, count, rate, size, UNKNOWN } from "./format.js";
import { LONGEST_GRAPH_MS } from "./rates.js";

/** @import {Point} from "./rates.js" */
/** @typedef {Exclude<keyof Point, "at">} Field */
/** @typedef {{field: Field, title: string, unit: string, format: (value: number) => string}} Graph */

/** @type {Graph[]} */
const GRAPHS = [
  { field: "published", title: "Published", unit: "msg/s", format: rate },
  { field: "delivered", title: "Delivered", unit: "msg/s", format: rate },
  { field: "connects", title: "Connects", unit: "/s", format: rate },
  { field: "clients", title: "Clients", unit: "open", format: count },
  { field: "memory", title: "Memory", unit: "", format: size },
];
/** The time axis grows as the page stays open. */
const SPANS_MS = [60_000, 120_000, LONGEST_GRAPH_MS];

/** A round top for the axis, whose half is round too. @param {number} peak @param {boolean} isBytes */
function ceiling(peak, isBytes) {
  if (isBytes) return 2 ** Math.ceil(Math.log2(Math.max(peak, 2048)));
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(peak, 2)));
  return ([2, 4, 6, 8].find((step) => step * magnitude >= peak) ?? 10) * magnitude;
}

/** The stretches between gaps, as x and y from 0 to 100. @param {[number, number | null][]} places */
function stretches(places) {
  /** @type {[number, number][][]} */
  const all = [[]];
  for (const [x, y] of places) {
    if (y === null) all.push([]);
    else all.at(-1)?.push([Number(x.toFixed(2)), Number(y.toFixed(2))]);
  }
  // A line from a point to itself is a dot.
  return all.filter((it) => it.length > 0).map((it) => (it.length > 1 ? it : [...it, ...it]));
}

/** @param {Graph} graph @param {Point[]} points @param {number} end @param {number} span */
function figure({ field, title, unit, format }, points, end, span) {
  const peak = Math.max(0, ...points.map((it) => it[field] ?? 0));
  const top = ceiling(peak, field === "memory");
  const lines = stretches(
    points.map(({ at, [field]: value }) => [
      100 - (100 * (end - at)) / span,
      value === null ? null : 100 - (100 * value) / top,
    ]),
  );
  const areas = lines.map((line) => `M${line[0]?.[0]},100L${line.join("L")}V100Z`);
  const now = points.at(-1)?.[field] ?? null;
  const label = `${title} over the last ${age(span / 1000)}, at most ${format(peak)} ${unit}`;
  const ticks = [top, top / 2, 0].map(field === "memory" ? size : compact);
  return h(
    "figure",
    { class: `card graph ${field}` },
    h("figcaption", {}, title, h("span", {}, h("b", {}, now === null ? UNKNOWN : format(now)), unit && ` ${unit}`)),
    h("div", { class: "y-axis", "aria-hidden": "true" }, ...ticks.map((tick) => h("span", {}, tick))),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      h("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
      h("path", { class: "area", d: areas.join("") }),
      h("path", { class: "line", d: lines.map((line) => `M${line.join("L")}`).join("") }),
    ),
    h(
      "div",
      { class: "x-axis", "aria-hidden": "true" },
      h("span", {}, `${age(span / 1000)} ago`),
      h("span", {}, "now"),
    ),
  );
}

/** @param {Point[]} points */
export function showGraphs(points) {
  const end = points.at(-1)?.at ?? 0;
  const known = end - (points[0]?.at ?? end);
  const span = SPANS_MS.find((it) => it >= known) ?? LONGEST_GRAPH_MS;
  render("graphs", ...GRAPHS.map((graph) => figure(graph, points, end, span)));
}
