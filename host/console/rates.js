// Turns the proxy's rising counts into rates. A rate is null until there are two samples of one process.

import { sum } from "./format.js";

/** @import {Destination, Login, Overview, Plugin, Totals} from "./api.js" */
/**
 * @typedef {number | null} Rate
 * @typedef {{at: number, published: Rate, delivered: Rate, connects: Rate, clients: Rate, memory: Rate}} Point
 * @typedef {Destination & {key: string, messages: Rate, bytes: Rate, returned: Rate, redelivered: Rate, nacked: Rate,
 *   meanSeconds: Rate, isStalled: boolean}} DestinationRates
 * @typedef {Login & {key: string, connects: Rate, published: Rate, bytes: Rate, delivered: Rate}} LoginRates
 * @typedef {Plugin & {key: string, callRate: Rate, meanSeconds: Rate, load: Rate}} PluginRates
 * @typedef {{logins: LoginRates[], exchanges: DestinationRates[], queues: DestinationRates[], plugins: PluginRates[],
 *   dropped: Rate}} Rates
 */

export const LONGEST_GRAPH_MS = 300_000;
/** The tables average over this long, so that their rows do not jump about. */
const WINDOW_MS = 5500;
/** As in `amqplug top`: a consumer that is merely slow is not put first. */
const STALLED_AFTER_SECONDS = 5;

/** @param {{user: string, vhost: string}} it */
export const loginKey = (it) => JSON.stringify([it.user, it.vhost]);

/** @param {Destination} it */
const destinationKey = (it) => JSON.stringify([it.user, it.vhost, it.name]);

/** A count that fell has begun again from nothing. @param {number} now */
const rise = (now, before = 0) => (now < before ? now : now - before);

/** @param {number} count @param {number} seconds */
const per = (count, seconds) => (seconds > 0 ? count / seconds : null);

export class Samples {
  /** For the graphs, the oldest first. @type {Point[]} */
  points = [];
  /** @type {{at: number, overview: Overview}[]} */
  #recent = [];

  /** @param {Overview} now @param {number} at Milliseconds, by the page's clock. @returns {Rates} */
  add(now, at) {
    // During an upgrade two processes answer on one port. In a container each new process has the same pid.
    const isEarlier = (/** @type {Overview} */ it) => it.status.pid === now.status.pid && it.uptime_ms < now.uptime_ms;
    this.#recent = this.#recent.filter(({ overview }) => overview.status.pid !== now.status.pid || isEarlier(overview));
    const last = this.#recent.findLast((it) => isEarlier(it.overview))?.overview ?? now;
    this.#recent = [...this.#recent.filter((it) => at - it.at < WINDOW_MS), { at, overview: now }];
    const first = this.#recent.find((it) => isEarlier(it.overview))?.overview ?? now;
    this.#plot(point(last, now, at));
    return rates(first, now);
  }

  /** Leaves a gap in the graphs, for a time of which nothing is known. @param {number} at */
  interrupt(at) {
    this.#recent = [];
    this.#plot({ at, published: null, delivered: null, connects: null, clients: null, memory: null });
  }

  /** @param {Point} point */
  #plot(point) {
    this.points = [...this.points.filter((it) => point.at - it.at <= LONGEST_GRAPH_MS), point];
  }
}

/** @param {Overview} before @param {Overview} now @param {number} at @returns {Point} */
function point(before, now, at) {
  const seconds = (now.uptime_ms - before.uptime_ms) / 1000;
  /** @param {"published" | "delivered" | "clients_accepted"} field */
  const rate = (field) => per(Math.max(now.status[field] - before.status[field], 0), seconds);
  return {
    at,
    published: rate("published"),
    delivered: rate("delivered"),
    connects: rate("clients_accepted"),
    clients: now.status.clients,
    memory: now.status.memory_bytes,
  };
}

/** @param {Overview} before @param {Overview} now @returns {Rates} */
function rates(before, now) {
  const seconds = (now.uptime_ms - before.uptime_ms) / 1000;
  const exchanges = destinations(before.exchanges, now.exchanges, seconds);
  const queues = destinations(before.queues, now.queues, seconds);
  return {
    exchanges,
    queues,
    logins: logins(before.logins, now.logins, seconds, exchanges, queues),
    plugins: plugins(before.plugins, now.plugins, seconds),
    dropped: per(rise(now.status.dropped_publishes, before.status.dropped_publishes), seconds),
  };
}

/** @param {Destination[]} before @param {Destination[]} now @param {number} seconds @returns {DestinationRates[]} */
function destinations(before, now, seconds) {
  const earlier = new Map(before.map((it) => [destinationKey(it), it.totals]));
  const timed = (/** @type {Totals | undefined} */ totals) => sum(totals?.buckets ?? [], (count) => count);
  return now.map((it) => {
    const key = destinationKey(it);
    const found = earlier.get(key);
    const old = found && found.messages <= it.totals.messages ? found : undefined;
    /** @param {Exclude<keyof Totals, "buckets">} field */
    const added = (field) => rise(it.totals[field], old?.[field]);
    return {
      ...it,
      key,
      messages: per(added("messages"), seconds),
      bytes: per(added("bytes"), seconds),
      returned: per(added("returned"), seconds),
      redelivered: per(added("redelivered"), seconds),
      nacked: per(added("nacked"), seconds),
      meanSeconds: per(added("micros") / 1e6, rise(timed(it.totals), timed(old))),
      isStalled: it.stalled_seconds >= STALLED_AFTER_SECONDS,
    };
  });
}

/**
 * A login's rates are the sums of its rows' rates. Its own totals would fall when one of those rows expires.
 * @param {Login[]} before @param {Login[]} now @param {number} seconds
 * @param {DestinationRates[]} exchanges @param {DestinationRates[]} queues
 * @returns {LoginRates[]}
 */
function logins(before, now, seconds, exchanges, queues) {
  /** @param {DestinationRates[]} rows @param {"messages" | "bytes"} field */
  const byLogin = (rows, field) => {
    /** @type {Map<string, number>} */
    const sums = new Map();
    for (const row of rows) sums.set(loginKey(row), (sums.get(loginKey(row)) ?? 0) + (row[field] ?? 0));
    return (/** @type {string} */ key) => (seconds > 0 ? (sums.get(key) ?? 0) : null);
  };
  const published = byLogin(exchanges, "messages");
  const bytes = byLogin(exchanges, "bytes");
  const delivered = byLogin(queues, "messages");
  const earlier = new Map(before.map((it) => [loginKey(it), it.connections]));
  return now.map((it) => {
    const key = loginKey(it);
    const connects = per(rise(it.connections, earlier.get(key)), seconds);
    return { ...it, key, connects, published: published(key), bytes: bytes(key), delivered: delivered(key) };
  });
}

/** @param {Plugin[]} before @param {Plugin[]} now @param {number} seconds @returns {PluginRates[]} */
function plugins(before, now, seconds) {
  return now.map((it) => {
    const old = before.find((old) => old.name === it.name && old.calls <= it.calls);
    const calls = it.calls - (old?.calls ?? 0);
    const spent = rise(it.call_seconds, old?.call_seconds);
    const meanSeconds = per(spent, calls) ?? per(it.call_seconds, it.calls);
    return { ...it, key: it.name, callRate: per(calls, seconds), meanSeconds, load: per(spent, seconds) };
  });
}
