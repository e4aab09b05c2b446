// What needs a look, the worst first.

import { foreign, h, name, render } from "./dom.js";
import { age, count, counted, rate, sum } from "./format.js";

/** @import {Cutover, Event, Sides, Status} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Rates} from "./rates.js" */
/** @typedef {{key: string, tone: "bad" | "warn" | "info", title: string, detail: Child[], link?: string}} Notice */

const TONES = ["bad", "warn", "info"];
const MOST_OF_A_KIND = 3;
const RECENT_MS = 300_000;
const CLOSES = new Set(["close", "channel-close", "reap"]);
/** One login is pointed out if it publishes this many a second, and this share of all. */
const FLOOD = { rate: 500, share: 0.6 };
/** It then stays until it falls to this part of either, so that the notice does not flicker. */
const FLOOD_ENDS = 0.85;

/** The key of that login. @type {string | undefined} */
let flooder;

/** @param {string} key @param {Notice["tone"]} tone @param {string} title @param {Child[]} detail @returns {Notice} */
const notice = (key, tone, title, ...detail) => ({ key, tone, title, detail });

/** The first few, and a count of the rest. @param {Notice[]} all @param {string} noun */
function few(all, noun) {
  const next = all[MOST_OF_A_KIND];
  if (!next) return all;
  return [
    ...all.slice(0, MOST_OF_A_KIND),
    notice(noun, next.tone, `And ${count(all.length - MOST_OF_A_KIND)} more`, noun),
  ];
}

/** @param {Status} status */
function upstreams(status) {
  const found = ["down", "draining", "drained"].flatMap((state) =>
    status.upstreams
      .filter((it) => it.state === state)
      .map((it) => {
        const detail = state === "down" ? "cannot be reached." : `gets no new links, and has ${count(it.links)} left.`;
        const tone = state === "down" ? "bad" : "warn";
        return notice(`upstream ${it.name}`, tone, `Upstream ${state}`, name(it.name), ` ${detail}`);
      }),
  );
  return few(found, "upstreams are out of use.");
}

/** @param {Status} status @param {Rates} rates */
function pressure(status, rates) {
  /** @type {[number | null, Notice["tone"], string, (count: number) => string][]} */
  const signs = [
    [status.blocked_links, "bad", "Publishers blocked", (n) => `A broker's alarm blocks ${counted(n, "link")}.`],
    [status.held_clients, "warn", "Waiting for a broker", (n) => `${counted(n, "client")} must wait for it.`],
    [status.memory_waiters, "warn", "Memory is short", (n) => `The proxy has stopped reading ${counted(n, "socket")}.`],
    [
      status.dropped_publishes,
      rates.dropped ? "bad" : "warn",
      "Publishes dropped",
      (n) => `${count(n)} since the start${rates.dropped ? `, and ${rate(rates.dropped)} a second now` : ""}.`,
    ],
  ];
  return signs.flatMap(([value, tone, title, detail]) => (value ? notice(title, tone, title, detail(value)) : []));
}

/** @param {Rates} rates @returns {Notice[]} */
function stalled({ queues }) {
  const [worst, ...rest] = queues.filter((it) => it.isStalled).sort((a, b) => b.stalled_seconds - a.stalled_seconds);
  if (!worst) return [];
  const detail = [
    `Client ${worst.stalled_client} (`,
    name(worst.user),
    `) has acked nothing for ${age(worst.stalled_seconds)} on `,
    name(worst.name),
    rest.length > 0 ? `. The same goes for ${counted(rest.length, "more queue")}.` : ".",
  ];
  return [{ ...notice("stalled", "warn", "Stalled consumer", ...detail), link: "queues" }];
}

/** @param {Rates} rates @returns {Notice[]} */
function flood({ logins }) {
  const all = sum(logins, (it) => it.published ?? 0);
  const least = Math.max(FLOOD.rate, all * FLOOD.share);
  const top = logins.find((it) => (it.published ?? 0) >= least * (it.key === flooder ? FLOOD_ENDS : 1));
  flooder = top?.key;
  if (!top?.published) return [];
  const share = ` publishes ${rate(top.published)} a second, ${Math.round((100 * top.published) / all)}% of all.`;
  const latest = top.latest ? [" A recent client is ", name(top.latest), "."] : [];
  return [{ ...notice("flood", "info", "Heavy publisher", name(top.user), share, ...latest), link: "logins" }];
}

/** @param {Event[]} events @param {number} unixMs @returns {Notice[]} */
function closes(events, unixMs) {
  const recent = events.filter((it) => CLOSES.has(it.kind) && unixMs - it.unix_ms < RECENT_MS);
  const [latest] = recent;
  if (!latest) return [];
  const who = latest.name ?? latest.user;
  const detail = [
    recent.length > 1 && `${count(recent.length)} in the last ${age(RECENT_MS / 1000)}. The latest: `,
    `Client ${latest.client}`,
    ...(who ? [" (", name(who), ")"] : []),
    `, ${age((unixMs - latest.unix_ms) / 1000)} ago: ${latest.code ?? ""} `,
    foreign(latest.reason),
  ];
  return [{ ...notice("closes", "warn", "Recent close", ...detail), link: "history" }];
}

/** @param {Cutover} it */
function cutover(it) {
  const moved = (/** @type {Sides} */ sides) => `${count(sides.new)} of ${count(sides.old + sides.new)}`;
  const ready = sum(it.queues, (queue) => queue.messages);
  return notice(
    `cutover ${it.vhost}`,
    it.problems.length > 0 ? "warn" : "info",
    `Cutover ${it.stage}`,
    "Vhost ",
    name(it.vhost),
    ` from ${it.from} to ${it.to}. ${moved(it.publishers)} publishers and ${moved(it.consumers)} consumers have moved.`,
    it.stage !== "done" && ` ${count(ready)} ready and ${count(it.unacked)} unacked are left.`,
    !it.configured && " No route says so yet.",
    ...(it.waiting_for ? [" Waiting for ", foreign(it.waiting_for), "."] : []),
    ...it.problems.slice(0, 1).flatMap((problem) => [" ", foreign(problem)]),
  );
}

/** @param {Status} it */
function oldProcess(it) {
  const load = `${counted(it.clients, "client")}, ${counted(it.consumers, "consumer")} and ${counted(it.links, "link")}`;
  const detail = `Pid ${it.pid}, version ${it.version}, is ${it.state} with ${load}. This page does not count them.`;
  return notice(`process ${it.pid}`, "info", "Old process", detail);
}

/** @param {Status} status @param {Rates} rates @param {Event[]} events @param {number} unixMs */
export function showNotices(status, rates, events, unixMs) {
  const notices = [
    ...upstreams(status),
    ...pressure(status, rates),
    ...stalled(rates),
    ...closes(events, unixMs),
    ...flood(rates),
    ...few(status.cutovers.map(cutover), "vhosts have a cutover."),
    ...few(status.old_processes.map(oldProcess), "old processes are running."),
  ].sort((a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone));
  const shapes = notices.map(({ key, tone, title, detail, link }) =>
    h(
      "p",
      { key, class: `notice ${tone}` },
      h("strong", {}, title),
      h("span", {}, ...detail),
      link && h("a", { href: `#${link}-title` }, `See ${link}`),
    ),
  );
  render("notices", ...shapes);
  // Without the figures, which a screen reader would repeat every second.
  render("announcement", notices.map((it) => it.title).join(". "));
}
