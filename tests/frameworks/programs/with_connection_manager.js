// amqp-connection-manager, which confirms, and keeps publishes until it has a connection. Argument: publish or work.

const net = require("node:net");
const { text } = require("node:stream/consumers");
const manager = require("amqp-connection-manager");

const { BROKER_URL, DESK_PORT, NAME, PREFETCH } = process.env;

function ask(line) {
  const desk = net.connect(Number(DESK_PORT), "127.0.0.1");
  desk.write(`${NAME} ${line}\n`);
  return text(desk);
}

async function consume(channel) {
  await channel.prefetch(Number(PREFETCH));
  await channel.consume("jobs", async (message) => {
    if (!message) return ask("error the consumer was cancelled");
    await ask(`start ${message.content}`);
    await ask(`done ${message.content}`);
    try {
      // The wrapper's ack would send an old tag on the new channel, and the broker would close that for good.
      channel.ack(message);
    } catch (error) {
      await ask(`error ${error}`);
    }
  });
}

async function publish(wrapper) {
  await wrapper.waitForConnect();
  for (;;) {
    const [number] = (await ask("next")).split(" ");
    await wrapper.sendToQueue("jobs", number, { persistent: true }).then(
      () => ask("sent"),
      (error) => ask(`failed ${error}`),
    );
  }
}

const works = process.argv[2] === "work";
const wrapper = manager.connect([BROKER_URL]).createChannel({
  async setup(channel) {
    await channel.assertQueue("jobs", { durable: true });
    if (works) await consume(channel);
  },
});
wrapper.on("error", (error) => ask(`error ${error}`));
if (!works) publish(wrapper);
