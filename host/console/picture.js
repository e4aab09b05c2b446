// Logins, their shared and private links, and the upstreams. A column's boxes have equal room, so no line is measured.

import { badge, h, name, render } from "./dom.js";
import { count, counted, rate, sum } from "./format.js";
import { loginKey } from "./rates.js";

/** @import {Flow, Overview, Upstream} from "./api.js" */
/** @import {Child, Shape} from "./dom.js" */
/** @import {Rates} from "./rates.js" */

const MOST_BOXES = 6;
const WIDEST_LINE = 14;
const KINDS = /** @type {const} */ ([
  { field: "shared_links", style: "shared", title: "Shared links", note: "pooled among clients" },
  { field: "private_links", style: "private", title: "Private links", note: "one client each" },
]);
/** @type {Record<string, string>} */
const TONES = { up: "good", down: "bad", draining: "warn", drained: "warn" };

/** @typedef {(typeof KINDS)[number]} Kind */

/** One to a box, except that the last box takes all for which there is no room. @template T @param {T[]} items */
function boxed(items) {
  const alone = items.length > MOST_BOXES ? MOST_BOXES - 1 : items.length;
  return [...items.slice(0, alone).map((it) => [it]), items.slice(alone)].filter((it) => it.length > 0);
}

/** @param {Flow[]} flows @param {Kind} kind @param {Upstream[]} [upstreams] All of them, if left out. */
function links(flows, kind, upstreams) {
  const entries = flows.flatMap((flow) => Object.entries(flow[kind.field]));
  return sum(entries, ([to, number]) => (!upstreams || upstreams.some((it) => it.name === to) ? number : 0));
}

/** @param {string} key @param {string} style @param {Child[]} top @param {Child[]} bottom */
function box(key, style, top, bottom) {
  return h("li", { key, class: `box ${style}` }, h("div", {}, ...top), h("div", { class: "note" }, ...bottom));
}

/** @param {Flow[]} flows @param {Map<string, number | null>} published */
function loginBox(flows, published) {
  const [first] = flows;
  const clients = h(
    "b",
    {},
    counted(
      sum(flows, (it) => it.clients),
      "client",
    ),
  );
  const spoken = h("span", { class: "unseen" }, KINDS.map((it) => `${links(flows, it)} ${it.title}`).join(", "));
  const messages = sum(flows, (it) => published.get(loginKey(it)) ?? 0);
  const flow = messages > 0 && h("span", {}, `publishes ${rate(messages)}/s`);
  if (!first || flows.length > 1) {
    return box("rest", "rest", [h("span", {}, `${count(flows.length)} more logins`), clients], [flow, spoken]);
  }
  return box(loginKey(first), "", [name(first.user), clients], [name(first.vhost), flow, spoken]);
}

/** @param {Upstream[]} upstreams */
function upstreamBox(upstreams) {
  const [first] = upstreams;
  const total = h(
    "b",
    {},
    counted(
      sum(upstreams, (it) => it.links),
      "link",
    ),
  );
  if (!first || upstreams.length > 1) {
    return box("rest", "rest", [h("span", {}, `${count(upstreams.length)} more upstreams`)], [total]);
  }
  const about = [...first.groups, ...(first.tls ? ["TLS"] : [])].join(", ");
  const tone = TONES[first.state] ?? "";
  return box(first.name, tone, [name(first.name), badge(first.state, tone)], [name(about), total]);
}

/** @param {string} title @param {Shape[]} boxes */
function column(title, boxes) {
  return h("div", { class: "column" }, h("h3", {}, title), h("ul", {}, ...boxes));
}

/**
 * The lines between the two boxes in the middle and one of the outer columns.
 * @param {number[][]} counts By kind of link, then by outer box.
 * @param {number} outerX
 * @param {number} most The count that gets the widest line.
 */
function wires(counts, outerX, most) {
  const middle = (/** @type {number} */ at, /** @type {number} */ of) => ((100 * (at + 0.5)) / of).toFixed(2);
  const paths = counts.flatMap((byBox, kind) =>
    byBox.map((number, at) => {
      const [outer, inner] = [middle(at, byBox.length), middle(kind, KINDS.length)];
      const d = `M${outerX},${outer}C50,${outer} 50,${inner} ${100 - outerX},${inner}`;
      const width = Math.max((WIDEST_LINE * number) / most, 1.5).toFixed(1);
      return number > 0 && h("path", { d, class: KINDS[kind]?.style, "stroke-width": width });
    }),
  );
  return h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, ...paths);
}

/** @param {Overview} overview @param {Rates} rates */
export function showPicture({ flows, status }, rates) {
  const logins = boxed(flows);
  const isWell = (/** @type {Upstream} */ it) => Number(it.state === "up" || it.state === "idle");
  const hasRoom = status.upstreams.length <= MOST_BOXES;
  const upstreams = boxed(hasRoom ? status.upstreams : status.upstreams.toSorted((a, b) => isWell(a) - isWell(b)));
  const left = KINDS.map((kind) => logins.map((some) => links(some, kind)));
  const right = KINDS.map((kind) => upstreams.map((some) => links(flows, kind, some)));
  const most = Math.max(6, ...left.flat(), ...right.flat());
  const published = new Map(rates.logins.map((it) => [it.key, it.published]));
  const nobody = box("none", "rest", ["No clients"], [`Point one at ${status.listeners[0] ?? "the proxy"}`]);
  const kinds = KINDS.map((kind) =>
    box(kind.style, kind.style, [h("span", {}, kind.title), h("b", {}, count(links(flows, kind)))], [kind.note]),
  );
  render(
    "picture",
    column("Logins", logins.length > 0 ? logins.map((some) => loginBox(some, published)) : [nobody]),
    wires(left, 0, most),
    column("Links", kinds),
    wires(right, 100, most),
    column("Upstreams", upstreams.map(upstreamBox)),
  );
}
