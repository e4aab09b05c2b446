// The header and the totals.

import { byId, h, render } from "./dom.js";
import { age, compact, count, counted, size } from "./format.js";

/** @import {Status} from "./api.js" */

/** @param {string} state @param {string} tone */
export function showState(state, tone) {
  const badge = byId("state", HTMLElement);
  if (badge.textContent !== state) badge.textContent = state;
  badge.className = `badge ${tone}`;
  document.title = `amqplug · ${state} · ${location.host}`;
}

/** @param {string} label @param {number} value @param {string} note */
function total(label, value, note) {
  const figure = h("dd", { class: "figure", title: count(value) }, value < 1e6 ? count(value) : compact(value));
  return h("div", {}, h("dt", {}, label), figure, h("dd", { class: "note" }, note));
}

/** @param {Status} status */
export function showSummary(status) {
  showState(status.state, status.state === "serving" ? "good" : "warn");
  const about = [`version ${status.version}`, `pid ${status.pid}`, `up ${age(status.uptime_seconds)}`];
  render("about", [...about, counted(status.workers, "worker"), ...status.listeners].join(" · "));
  const { clients, links, memory_bytes: memory, memory_limit_bytes: limit } = status;
  const totals = [
    total("Clients", clients, `${count(status.clients_accepted)} since the start`),
    total(
      "Links",
      links,
      links > 0 && clients > links ? `${(clients / links).toFixed(1)} clients a link` : "to brokers",
    ),
    total("Consumers", status.consumers, `${counted(status.channels, "channel")} open`),
    total("Published", status.published, `${size(status.published_bytes)} in all`),
    total("Delivered", status.delivered, `${size(status.delivered_bytes)} in all`),
    h(
      "div",
      {},
      h("dt", {}, "Memory"),
      h("dd", { class: "figure" }, size(memory)),
      h("dd", { class: "note" }, limit > 0 ? `of a ${size(limit)} limit` : "no limit"),
    ),
  ];
  render("totals", h("dl", {}, ...totals));
}
