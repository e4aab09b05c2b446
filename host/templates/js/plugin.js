import "./runtime.js";
import { inBatches } from "./batches.js";

const settings = { max_size: 1 << 20 };

// Built once, since objects are what costs time here.
const mark = { name: "checked-by", value: { tag: "text", val: "{{name}}" } };
const checked = { tag: "change", val: { setHeaders: [mark], removeHeaders: [] } };

export const lifecycle = {
  configure(config) {
    for (const [key, value] of Object.entries(JSON.parse(config))) {
      if (!Object.hasOwn(settings, key)) throw `unknown setting \`${key}\``;
      if (!Number.isInteger(value)) throw `${key}: expected a whole number`;
      settings[key] = value;
    }
    return {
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
    if (message.size > settings.max_size) {
      console.log(`rejected ${message.size} bytes for ${message.routingKey}`);
      return { tag: "reject", val: { reply: { code: 406, text: "the message is too large" }, requeue: false } };
    }
    return checked;
  },

  onDelivery(message, delivery) {
    return { tag: "forward" };
  },
};

export const batches = inBatches(messages);
