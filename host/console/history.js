// The latest events, and their filter.

import { badge, byId, empty, foreign, h, render } from "./dom.js";
import { clock, count, counted } from "./format.js";

/** @import {Event} from "./api.js" */

/** Each kind of event, and its tone. @type {Record<string, string>} */
const KINDS = {
  close: "bad",
  "channel-close": "warn",
  disconnect: "",
  cancel: "warn",
  reap: "warn",
  loss: "bad",
  recovery: "good",
  alarm: "bad",
  plugin: "info",
  reload: "info",
  move: "info",
  process: "info",
};
const FACTS = /** @type {const} */ ([
  "client",
  "name",
  "user",
  "vhost",
  "address",
  "channel",
  "queue",
  "upstream",
  "plugin",
]);

const kind = byId("kind", HTMLSelectElement);
const filter = byId("filter", HTMLInputElement);
/** @type {Event[]} */
let latest = [];

/** @param {Event} event */
const facts = (event) => FACTS.filter((fact) => event[fact] !== null);

/** @param {Event} event @param {string[]} words */
function matches(event, words) {
  const about = facts(event).map((fact) => `${fact} ${event[fact]}`);
  const text = [event.kind, event.code, event.reason, ...about].join(" ").toLowerCase();
  return (!kind.value || kind.value === event.kind) && words.every((word) => text.includes(word));
}

/** @param {Event} event */
function entry(event) {
  const moment = new Date(event.unix_ms).toISOString();
  const about = facts(event).map((fact) => h("span", {}, `${fact} `, foreign(String(event[fact])), " "));
  return h(
    "li",
    { key: `${event.id} ${event.unix_ms}` },
    h("time", { datetime: moment, title: moment }, clock(event.unix_ms)),
    badge(event.kind, KINDS[event.kind]),
    h(
      "div",
      {},
      h("p", {}, event.code !== null && h("b", {}, `${event.code} `), foreign(event.reason)),
      h("p", { class: "note" }, ...about),
    ),
  );
}

/** @param {Event[]} events The newest first. */
export function showHistory(events) {
  latest = events;
  const words = filter.value.toLowerCase().split(/\s+/);
  const shown = events.filter((event) => matches(event, words));
  const part = shown.length < events.length ? `${count(shown.length)} of the` : "The";
  const tally = `${part} latest ${counted(events.length, "event")}.`;
  render(
    "history",
    shown.length > 0
      ? h("ol", { tabindex: 0, "aria-labelledby": "history-title" }, ...shown.map(entry))
      : empty(events.length > 0 ? "No event matches." : "Nothing has been recorded."),
    h("p", { class: "more" }, h("span", {}, `${tally} For older ones, run `, h("code", {}, "amqplug events"), ".")),
  );
}

render("kind", h("option", { value: "" }, "All kinds"), ...Object.keys(KINDS).map((it) => h("option", {}, it)));
for (const control of [kind, filter]) control.addEventListener("input", () => showHistory(latest));
