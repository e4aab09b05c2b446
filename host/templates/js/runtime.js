// What QuickJS lacks inside a plugin. Import this first.
import log from "amqplug:plugin/log@0.1.0";
import random from "amqplug:plugin/random@0.1.0";

const show = (value) => (typeof value === "object" && !(value instanceof Error) ? json(value) : String(value));
const json = (value) => JSON.stringify(value, (_, item) => (typeof item === "bigint" ? String(item) : item));
const printer = (level) => (...values) => log.write(level, values.map(show).join(" "));

globalThis.console = {
  debug: printer("debug"),
  log: printer("info"),
  info: printer("info"),
  warn: printer("warn"),
  error: printer("error"),
};

// The engine's own generator is seeded when the plugin is built, so every instance would repeat it.
Math.random = () => Number(random.next() >> 11n) / 2 ** 53;

/** A body as text. Throws a URIError if it is not UTF-8. */
export function decode(bytes) {
  let binary = "";
  for (let start = 0; start < bytes.length; start += 4096) {
    binary += String.fromCharCode(...bytes.slice(start, start + 4096));
  }
  return decodeURIComponent(escape(binary));
}

/** Text as a UTF-8 body. */
export function encode(text) {
  return Uint8Array.from(unescape(encodeURIComponent(text)), (character) => character.charCodeAt(0));
}
