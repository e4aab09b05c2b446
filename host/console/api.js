// What the proxy says, and the token that it may want. The types follow host/src/admin/overview.rs.

import { recall, remember } from "./storage.js";

/**
 * @typedef {{name: string, groups: string[], tls: boolean, state: string, links: number}} Upstream
 * @typedef {{old: number, new: number}} Sides
 * @typedef {{vhost: string, from: string, to: string, stage: string, publishers: Sides, consumers: Sides,
 *   queues: {messages: number}[], unacked: number, waiting_for: string | null, problems: string[],
 *   configured: boolean}} Cutover
 * @typedef {{version: string, pid: number, state: string, uptime_seconds: number, workers: number,
 *   listeners: string[], clients: number, held_clients: number, channels: number, consumers: number, links: number,
 *   blocked_links: number, clients_accepted: number, published: number, published_bytes: number, delivered: number,
 *   delivered_bytes: number, upstreams: Upstream[], memory_bytes: number, memory_limit_bytes: number,
 *   dropped_publishes: number, memory_waiters: number | null, cutovers: Cutover[], old_processes: Status[]}} Status
 * @typedef {{messages: number, bytes: number, returned: number, redelivered: number, nacked: number, micros: number,
 *   buckets: number[]}} Totals
 * @typedef {{user: string, vhost: string, latest: string, connections: number}} Login
 * @typedef {{user: string, vhost: string, name: string, totals: Totals, consumers: number, unacked: number,
 *   stalled_seconds: number, stalled_client: number | null}} Destination
 * @typedef {{user: string, vhost: string, clients: number, shared_links: Record<string, number>,
 *   private_links: Record<string, number>}} Flow
 * @typedef {{name: string, source: string, sha256: string, mode: string, age_seconds: number, calls: number,
 *   call_seconds: number, faults: number, last_fault: string | null, verdicts: Record<string, number>}} Plugin
 * @typedef {{uptime_ms: number, status: Status, logins: Login[], exchanges: Destination[], queues: Destination[],
 *   flows: Flow[], plugins: Plugin[]}} Overview
 * @typedef {{id: number, unix_ms: number, kind: string, client: number | null, address: string | null,
 *   user: string | null, vhost: string | null, name: string | null, channel: number | null, queue: string | null,
 *   upstream: string | null, plugin: string | null, code: number | null, reason: string}} Event
 */

const KEY = "amqplug-token";
const TIMEOUT_MS = 5000;
let token = recall("sessionStorage", KEY);

/** An answer other than 200. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => token !== null;

/** @param {string | null} value */
export function setToken(value) {
  token = value;
  remember("sessionStorage", KEY, value);
}

/** @param {string} path */
async function get(path) {
  // No token has other characters, and fetch would throw at some.
  if (token !== null && !/^[!-~]+$/.test(token)) throw new Refusal(401, "");
  const response = await fetch(path, {
    headers: token === null ? {} : { Authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.ok) return response;
  const isPlain = response.headers.get("Content-Type")?.startsWith("text/plain");
  throw new Refusal(response.status, isPlain ? (await response.text()).trim().slice(0, 200) : response.statusText);
}

/**
 * The events come newest first. `unixMs` is by the proxy's clock, which may differ from the reader's.
 * @returns {Promise<{overview: Overview, events: Event[], unixMs: number}>}
 */
export async function ask() {
  const overview = await (await get("api/overview")).json();
  const response = await get("api/events");
  const unixMs = Date.parse(response.headers.get("Date") ?? "") || Date.now();
  return { overview, events: (await response.json()).reverse(), unixMs };
}
