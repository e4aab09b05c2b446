// The tables of queues, logins, exchanges and plugins.

import { badge, empty, foreign, h, name, render } from "./dom.js";
import { age, count, duration, rate, size, sum, UNKNOWN } from "./format.js";

/** @import {Child} from "./dom.js" */
/** @import {DestinationRates, LoginRates, PluginRates, Rate, Rates} from "./rates.js" */
/**
 * @template Row
 * @typedef {[heading: string, cell: (row: Row, all: Row[]) => Child | Child[], style?: string]} Column
 */
/**
 * @template Row
 * @typedef {object} Table
 * @property {string} id
 * @property {string} whenEmpty
 * @property {Column<Row>[]} columns The first names the row.
 * @property {(a: Row, b: Row) => number} [order]
 * @property {(row: Row) => string | false} [tone]
 * @property {number} [few] How many rows it shows until the reader asks for more.
 */

const FEW_ROWS = 8;
const MANY_ROWS = 100;
/** The verdicts that change nothing. */
const PASSIVE = new Set(["forward", "allow", "pass"]);
/** The ids of the tables that show many rows. @type {Set<string>} */
const expanded = new Set();

/** @param {Child[]} children */
const note = (...children) => h("div", { class: "note" }, ...children);

/** @param {DestinationRates} it */
const destination = (it) => [name(it.name), note(name(it.user), " on ", name(it.vhost))];

/** A rate that should be nothing. @param {Rate} value */
const unwanted = (value) => (value ? badge(rate(value), "warn") : rate(value));

/**
 * A rate, over a bar for its share of the column.
 * @template {string} Field
 * @param {Field} field
 * @returns {(row: Record<Field, Rate>, all: Record<Field, Rate>[]) => Child[]}
 */
function share(field) {
  return (row, all) => {
    const width = (100 * (row[field] ?? 0)) / (sum(all, (it) => it[field] ?? 0) || 1);
    const bar = h("rect", { x: `${(100 - width).toFixed(1)}%`, width: `${width.toFixed(1)}%`, height: "100%", rx: 2 });
    return [rate(row[field]), h("svg", { class: "bar", "aria-hidden": "true" }, bar)];
  };
}

/** @param {DestinationRates} a @param {DestinationRates} b */
const byMessages = (a, b) => (b.messages ?? 0) - (a.messages ?? 0);

/** @param {DestinationRates} it */
const stall = (it) => (it.isStalled ? it.stalled_seconds : 0);

/** @param {LoginRates} it */
const activity = (it) => (it.connects ?? 0) + (it.published ?? 0) + (it.delivered ?? 0);

/** @type {Table<DestinationRates>} */
const QUEUES = {
  id: "queues",
  whenEmpty: "No client is consuming. A queue appears here once one does.",
  order: (a, b) => stall(b) - stall(a) || byMessages(a, b) || b.unacked - a.unacked,
  tone: (it) => it.isStalled && "warn",
  columns: [
    ["Queue", destination],
    ["Stalled", (it) => it.isStalled && badge(`${age(stall(it))} · client ${it.stalled_client}`, "warn"), "text"],
    ["Delivered/s", share("messages"), "delivered"],
    ["Consumers", (it) => count(it.consumers)],
    ["Unacked", (it) => count(it.unacked)],
    ["Mean ack", (it) => duration(it.meanSeconds)],
    ["Redelivered/s", (it) => unwanted(it.redelivered)],
    ["Nacked/s", (it) => unwanted(it.nacked)],
  ],
};

/** @type {Table<LoginRates>} */
const LOGINS = {
  id: "logins",
  whenEmpty: "No login has been active since counting began. Point a client at the proxy.",
  order: (a, b) => activity(b) - activity(a),
  columns: [
    ["Login", (it) => [name(it.user), note(name(it.vhost), it.latest && " · ", it.latest && name(it.latest))]],
    ["Published/s", share("published"), "published"],
    ["Bytes/s", (it) => size(it.bytes)],
    ["Delivered/s", share("delivered"), "delivered"],
    ["Connects/s", (it) => rate(it.connects)],
  ],
};

/** @type {Table<DestinationRates>} */
const EXCHANGES = {
  id: "exchanges",
  whenEmpty: "Nothing has been published since counting began.",
  order: byMessages,
  columns: [
    ["Exchange", destination],
    ["Published/s", share("messages"), "published"],
    ["Mean confirm", (it) => duration(it.meanSeconds)],
    ["Returned/s", (it) => unwanted(it.returned)],
    ["Nacked/s", (it) => unwanted(it.nacked)],
  ],
};

/** @param {PluginRates} it */
function verdicts(it) {
  const all = Object.entries(it.verdicts).sort((a, b) => b[1] - a[1]);
  return [
    ...all.map(([verdict, number]) =>
      h("span", { class: PASSIVE.has(verdict) ? "badge" : "badge info" }, `${verdict} `, h("b", {}, count(number))),
    ),
    it.last_fault && h("div", { class: "fault", title: it.last_fault }, "Last fault: ", foreign(it.last_fault)),
  ];
}

/** @type {Table<PluginRates>} */
const PLUGINS = {
  id: "plugins",
  whenEmpty: "No plugin is loaded.",
  few: MANY_ROWS,
  tone: (it) => it.faults > 0 && "bad",
  columns: [
    ["Plugin", (it) => [name(it.name), note(`${it.mode} · `, name(it.source))]],
    ["Verdicts", verdicts, "text"],
    ["Calls/s", (it) => rate(it.callRate)],
    ["Calls", (it) => count(it.calls)],
    ["Cost per call", (it) => duration(it.meanSeconds)],
    ["Of one core", (it) => (it.load === null ? UNKNOWN : `${(100 * it.load).toFixed(2)}%`)],
    ["Faults", (it) => (it.faults > 0 ? badge(count(it.faults), "bad") : "0")],
  ],
};

/** @template {{key: string}} Row @param {Table<Row>} table @param {Row[]} rows */
function show(table, rows) {
  const { id, columns, order, tone, few = FEW_ROWS } = table;
  if (rows.length === 0) return render(id, empty(table.whenEmpty));
  const shown = (order ? rows.toSorted(order) : rows).slice(0, expanded.has(id) ? MANY_ROWS : few);
  const headings = columns.map(([heading, , style]) => h("th", { scope: "col", class: style }, heading));
  const body = shown.map((row) => {
    const cells = columns.map(([heading, cell, style], at) => {
      const content = [cell(row, rows)].flat();
      if (at === 0) return h("th", { scope: "row" }, ...content);
      const isNothing = ["0", "0 B", "0.00%", UNKNOWN].some((it) => it === content[0]);
      return h("td", { class: `${style ?? ""} ${isNothing ? "nothing" : ""}`, "data-label": heading }, ...content);
    });
    return h("tr", { key: row.key, class: tone?.(row) }, ...cells);
  });
  const toggle = () => {
    if (!expanded.delete(id)) expanded.add(id);
    show(table, rows);
  };
  const more = h(
    "p",
    { class: "more" },
    h("span", {}, rows.length > shown.length && `${count(rows.length - shown.length)} more not shown`),
    few < MANY_ROWS && h("button", { type: "button", onclick: toggle }, expanded.has(id) ? "Show fewer" : "Show more"),
  );
  const head = h("thead", {}, h("tr", {}, ...headings));
  render(
    id,
    h("table", { "aria-labelledby": `${id}-title` }, head, h("tbody", {}, ...body)),
    rows.length > few && more,
  );
}

/** @param {Rates} rates */
export function showTables(rates) {
  show(QUEUES, rates.queues);
  show(LOGINS, rates.logins);
  show(EXCHANGES, rates.exchanges);
  show(PLUGINS, rates.plugins);
}
