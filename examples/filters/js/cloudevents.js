// Wraps JSON messages from older publishers in a CloudEvents 1.0 envelope.
import { decode, encode } from "./runtime.js";

const settings = { source: "/amqp" };

export const lifecycle = {
  configure(config) {
    for (const [key, value] of Object.entries(JSON.parse(config))) {
      if (!Object.hasOwn(settings, key)) throw `unknown setting \`${key}\``;
      if (typeof value !== "string") throw `${key}: expected a string`;
      settings[key] = value;
    }
    console.log("wrapping JSON messages as events from", settings.source);
    return {
      publishes: { properties: true, body: true },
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

const randomId = () => Array.from({ length: 32 }, () => Math.floor(Math.random() * 16).toString(16)).join("");

export const messages = {
  onPublish({ routingKey, metadata: { properties }, body }) {
    if (!properties.contentType?.startsWith("application/json")) return { tag: "forward" };
    let data;
    try {
      data = decode(body);
      JSON.parse(data);
    } catch {
      return { tag: "reject", val: { reply: { code: 406, text: "the body is not JSON" }, requeue: false } };
    }
    const envelope = JSON.stringify({
      specversion: "1.0",
      id: properties.messageId ?? randomId(),
      source: settings.source,
      type: properties.kind ?? routingKey,
      time: new Date().toISOString(),
    });
    return {
      tag: "change",
      val: {
        // The data goes in as text, since parsing and printing would round large numbers.
        body: encode(`${envelope.slice(0, -1)},"data":${data}}`),
        properties: { ...properties, contentType: "application/cloudevents+json" },
        setHeaders: [],
        removeHeaders: [],
      },
    };
  },

  onDelivery() {
    return { tag: "forward" };
  },
};
