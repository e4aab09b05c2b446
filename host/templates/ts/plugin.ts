import "./runtime.js";
import { inBatches } from "./batches.js";
import type { Functions as Lifecycle } from "amqplug:plugin/lifecycle@0.1.0";
import type { Functions as Messages, MessageVerdict } from "amqplug:plugin/messages@0.1.0";
import type { Field } from "amqplug:plugin/types@0.1.0";

let maxSize = 1 << 20;

// Built once, since objects are what costs time here.
const mark: Field = { name: "checked-by", value: { tag: "text", val: "{{name}}" } };
const checked: MessageVerdict = { tag: "change", val: { setHeaders: [mark], removeHeaders: [] } };

export const lifecycle: Lifecycle = {
  configure(config) {
    for (const [key, value] of Object.entries(JSON.parse(config))) {
      if (key !== "max_size") throw `unknown setting \`${key}\``;
      if (typeof value !== "number" || !Number.isInteger(value)) throw `${key}: expected a whole number`;
      maxSize = value;
    }
    return {
      publishes: { properties: false, body: false },
      clients: false,
      methods: [],
      closes: false,
      cancels: false,
      links: false,
    };
  },

  tick() {},
};

export const messages: Messages = {
  onPublish(message) {
    if (message.size > maxSize) {
      console.log(`rejected ${message.size} bytes for ${message.routingKey}`);
      return { tag: "reject", val: { reply: { code: 406, text: "the message is too large" }, requeue: false } };
    }
    return checked;
  },

  onDelivery() {
    return { tag: "forward" };
  },
};

export const batches = inBatches(messages);
