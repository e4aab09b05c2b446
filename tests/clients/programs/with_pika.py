"""The round of tests/clients/test_libraries.py, with pika. Arguments: URL NAME."""

import json
import sys

import pika

url, name = sys.argv[1:]
server, client = (pika.BlockingConnection(pika.URLParameters(url)) for _ in range(2))


def collect(channel, queue, auto_ack=False):
    """Starts a consumer and returns the list that it fills."""
    bodies = []

    def take(_channel, delivery, _properties, body):
        bodies.append(body.decode())
        if not auto_ack:
            channel.basic_ack(delivery.delivery_tag)

    channel.basic_consume(queue, take, auto_ack=auto_ack)
    return bodies


def wait(bodies, count):
    while len(bodies) < count:
        server.process_data_events(0.005)
        client.process_data_events(0.005)
    return bodies


def work():
    channel, returned = client.channel(), 0
    channel.queue_declare(name, durable=True)
    for n in range(10):
        channel.basic_publish("", name, f"plain {n}")
    channel.confirm_delivery()
    for n in range(10):
        channel.basic_publish("", name, f"confirmed {n}", pika.BasicProperties(delivery_mode=2, headers={"n": n}))
    channel.basic_publish("", name, "x" * 300_000)
    try:
        channel.basic_publish("", f"{name}.nowhere", "lost", mandatory=True)
    except pika.exceptions.UnroutableError as error:
        returned = len(error.messages)
    worker = server.channel()
    worker.basic_qos(prefetch_count=5)
    return {"consumed": wait(collect(worker, name), 21), "returned": returned}


def fanout():
    publisher, inboxes = client.channel(), []
    publisher.exchange_declare(name, "fanout", auto_delete=True)
    for connection in (server, client):
        channel = connection.channel()
        queue = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(queue, name)
        inboxes.append(collect(channel, queue, auto_ack=True))
    for n in range(3):
        publisher.basic_publish(name, "", f"news {n}")
    return [wait(inbox, 3) for inbox in inboxes]


def rpc():
    def answer(channel, _delivery, properties, body):
        channel.basic_publish("", properties.reply_to, body.upper())

    service, replies = server.channel(), []
    service.queue_declare(f"{name}.rpc", exclusive=True)
    service.basic_consume(f"{name}.rpc", answer, auto_ack=True)
    for body in ("queue", "direct"):
        channel = client.channel()
        private = body == "queue"
        reply_to = channel.queue_declare("", exclusive=True).method.queue if private else "amq.rabbitmq.reply-to"
        inbox = collect(channel, reply_to, auto_ack=True)
        channel.basic_publish("", f"{name}.rpc", body, pika.BasicProperties(reply_to=reply_to))
        replies += wait(inbox, 1)
    return replies


report = {**work(), "fanout": fanout(), "rpc": rpc()}
client.close()
server.close()
print(json.dumps(report))
