// Copies a share of the publishes to an audit exchange. The original waits until the broker has confirmed its copy.
import { decode, encode } from "./runtime.js";
import broker from "amqplug:plugin/broker@0.1.0";
import metrics from "amqplug:plugin/metrics@0.1.0";
import verdicts from "amqplug:plugin/verdicts@0.1.0";

const settings = { exchange: "audit", percent: 100, timeout_seconds: 30, required: false };

export const lifecycle = {
  configure(config) {
    for (const [key, value] of Object.entries(JSON.parse(config))) {
      if (!Object.hasOwn(settings, key)) throw `unknown setting \`${key}\``;
      if (typeof value !== typeof settings[key]) throw `${key}: expected a ${typeof settings[key]}`;
      settings[key] = value;
    }
    if (!(settings.percent >= 0 && settings.percent <= 100)) throw "percent must be from 0 to 100";
    if (!(settings.timeout_seconds >= 0.01 && settings.timeout_seconds <= 600)) {
      throw "timeout_seconds must be from 0.01 to 600";
    }
    if (!settings.exchange || encode(settings.exchange).length > 255) throw "exchange must be 1 to 255 bytes long";
    return {
      // The host makes the copy, so neither properties nor body need enter the plugin.
      publishes: { properties: false, body: false },
      deliveries: null,
      clients: false,
      methods: [],
      closes: false,
      cancels: false,
      links: false,
      tickEvery: null,
    };
  },

  tick() {},
};

export const messages = {
  onPublish(message) {
    const note = verdicts.resumed();
    if (note) {
      if (note.length === 0 || !settings.required) return { tag: "forward" };
      const reply = { code: 406, text: `the audit copy failed: ${decode(note)}` };
      return { tag: "reject", val: { reply, requeue: false } };
    }
    if (message.exchange !== settings.exchange && Math.random() * 100 < settings.percent) {
      const timeout = BigInt(Math.round(settings.timeout_seconds * 1000));
      // The ticket outlasts the call, so that a call that times out still gets a verdict from here.
      const ticket = verdicts.defer(timeout + 5000n);
      broker.publish(
        { client: message.client, ticket, note: new Uint8Array(), timeout },
        {
          exchange: settings.exchange,
          routingKey: message.routingKey,
          mandatory: settings.required,
          copy: true,
          setHeaders: [{ name: "x-mirrored-from", value: { tag: "text", val: message.exchange } }],
          // The broker would route the copy by these too.
          removeHeaders: ["CC", "BCC"],
        },
      );
    }
    return { tag: "forward" };
  },

  onDelivery() {
    return { tag: "forward" };
  },
};

export const results = {
  onResult(context, outcome) {
    const failure = outcome.tag === "failed" ? outcome.val : null;
    metrics.count("copies_total", [{ name: "outcome", value: failure?.tag ?? "confirmed" }], 1n);
    const why = failure ? (failure.val?.text ?? failure.tag) : "";
    if (why && failure.tag !== "shadow") console.warn(`a copy failed: ${why}`);
    verdicts.resume(context.ticket, encode(why));
  },
};
