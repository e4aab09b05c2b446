// The round of tests/clients/test_libraries.py, with Node's amqplib. Arguments: URL NAME.
const amqp = require("amqplib");

const [url, name] = process.argv.slice(2);

// Starts a consumer; `all` resolves once it has `count` bodies.
async function collect(channel, queue, count, noAck) {
  const bodies = [];
  let finish;
  const all = new Promise((resolve) => (finish = resolve));
  const take = (message) => {
    if (!noAck) channel.ack(message);
    if (bodies.push(message.content.toString()) === count) finish(bodies);
  };
  await channel.consume(queue, take, { noAck });
  return { all };
}

async function work(server, client) {
  const plain = await client.createChannel();
  await plain.assertQueue(name, { durable: true });
  for (let n = 0; n < 10; n++) plain.sendToQueue(name, Buffer.from(`plain ${n}`));
  const confirming = await client.createConfirmChannel();
  let returned = 0;
  confirming.on("return", () => returned++);
  for (let n = 0; n < 10; n++) {
    confirming.sendToQueue(name, Buffer.from(`confirmed ${n}`), { persistent: true, headers: { n } });
  }
  confirming.sendToQueue(name, Buffer.alloc(300000, "x"));
  confirming.sendToQueue(`${name}.nowhere`, Buffer.from("lost"), { mandatory: true });
  await confirming.waitForConfirms();
  const worker = await server.createChannel();
  await worker.prefetch(5);
  const consumed = await (await collect(worker, name, 21, false)).all;
  // amqplib may send connection.close ahead of a channel's queued acks.
  await worker.close();
  return { consumed, returned };
}

async function fanout(server, client) {
  const publisher = await client.createChannel();
  await publisher.assertExchange(name, "fanout", { durable: false, autoDelete: true });
  const inboxes = [];
  for (const connection of [server, client]) {
    const channel = await connection.createChannel();
    const { queue } = await channel.assertQueue("", { exclusive: true });
    await channel.bindQueue(queue, name, "");
    inboxes.push(await collect(channel, queue, 3, true));
  }
  for (let n = 0; n < 3; n++) publisher.publish(name, "", Buffer.from(`news ${n}`));
  return Promise.all(inboxes.map((inbox) => inbox.all));
}

async function rpc(server, client) {
  const service = await server.createChannel();
  await service.assertQueue(`${name}.rpc`, { exclusive: true });
  const answer = ({ properties, content }) =>
    service.sendToQueue(properties.replyTo, Buffer.from(content.toString().toUpperCase()));
  await service.consume(`${name}.rpc`, answer, { noAck: true });
  const replies = [];
  for (const body of ["queue", "direct"]) {
    const channel = await client.createChannel();
    const replyTo =
      body === "queue" ? (await channel.assertQueue("", { exclusive: true })).queue : "amq.rabbitmq.reply-to";
    const inbox = await collect(channel, replyTo, 1, true);
    channel.sendToQueue(`${name}.rpc`, Buffer.from(body), { replyTo });
    replies.push(...(await inbox.all));
  }
  return replies;
}

async function main() {
  const [server, client] = await Promise.all([amqp.connect(url), amqp.connect(url)]);
  const report = await work(server, client);
  report.fanout = await fanout(server, client);
  report.rpc = await rpc(server, client);
  await client.close();
  await server.close();
  console.log(JSON.stringify(report));
}

main();
