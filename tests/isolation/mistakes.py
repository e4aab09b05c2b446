"""Mistakes on one channel for which RabbitMQ closes the whole connection."""

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from harness import Channel, frame, header_frame, method_frame, unique
from harness.codec import BODY, HEADER, HEARTBEAT, METHOD, Raw, header_payload, long_string, method_payload

# The broker hangs up with no close frame, where the proxy must give a 5xx close.
RESET = "reset"
# The broker takes it, or closes only the channel.
SURVIVES = "survives"


@dataclass
class Mistake:
    name: str
    outcome: int | str
    # Frames for channel 1, or a function of that channel and a queue maker that sends them.
    act: bytes | Callable[[Channel, Callable[..., str]], object]
    outcome_on_4: int | str | None = None

    def expected(self, version):
        return self.outcome_on_4 if version != "3.10" and self.outcome_on_4 else self.outcome

    def make(self, channel, make_queue):
        if isinstance(self.act, bytes):
            channel.client.write(self.act)
        else:
            self.act(channel, make_queue)


def on_1(name, /, **fields):
    return method_frame(1, name, **fields)


PUBLISH = on_1("basic.publish", routing_key="nowhere")
QOS = method_payload("basic.qos")
DECIMAL = Raw(b"D\x02\0\0\x01\x3a")
LONG_NAME = "é" * 127
FALSE_UUID = "urn:uuid:" + "z" * 36
NOT_UTF8 = b"\xff\xfe"
PREFETCH = [{"prefetch_count": 1}]
GLOBAL_PREFETCH = [*PREFETCH, {"prefetch_count": 5, "global_": True}]


def with_header(payload):
    return PUBLISH + frame(HEADER, 1, payload)


def with_headers(table):
    return PUBLISH + header_frame(1, 0, headers=table)


def on_queue(kind, name, /, prefetch=(), **fields):
    def act(channel, make_queue):
        for qos in prefetch:
            channel.call("basic.qos", **qos)
        channel.send(name, queue=make_queue(kind), **fields)

    return act


def consume_stream(**arguments):
    return on_queue("stream", "basic.consume", prefetch=PREFETCH, arguments=arguments)


def after_close(name):
    def act(channel, _):
        channel.close()
        channel.send(name)

    return act


def after_a_stream_delivery(name, **fields):
    def act(channel, make_queue):
        stream = make_queue("stream")
        channel.publish(stream)
        channel.consume(stream, prefetch=1, arguments={"x-stream-offset": "first"})
        channel.delivery()
        channel.send(name, **fields)

    return act


def to_a_stream(**properties):
    return lambda channel, make_queue: channel.publish(make_queue("stream"), b"body", **properties)


def reuse_consumer_tag(channel, make_queue):
    queue = make_queue()
    channel.consume(queue, consumer_tag="twice")
    channel.send("basic.consume", queue=queue, consumer_tag="twice")


def too_many_channels(channel, _):
    # Every author logs in with a channel_max of 4.
    channel.client.write(b"".join(method_frame(number, "channel.open") for number in range(2, 6)))


def declare(**arguments):
    def act(channel, make_queue):
        # A harmless declare first, so that only the arguments are new to the proxy.
        channel.declare(make_queue(), durable=True)
        channel.send("queue.declare", queue=unique(), durable=True, arguments=arguments)

    return act


MISTAKES = [
    Mistake("method on an unopened channel", 504, method_frame(9, "basic.qos")),
    Mistake("close-ok on an unopened channel", 504, method_frame(9, "channel.close-ok")),
    Mistake("method on a closed channel", 504, after_close("basic.qos")),
    Mistake("close-ok on a closed channel", 504, after_close("channel.close-ok")),
    Mistake("open on an open channel", 504, on_1("channel.open")),
    Mistake("channel method on channel 0", 504, method_frame(0, "basic.qos")),
    Mistake("stray connection.close-ok", 504, method_frame(0, "connection.close-ok")),
    Mistake("stray close-ok", 503, on_1("channel.close-ok")),
    Mistake("stray flow-ok", 503, on_1("channel.flow-ok", active=True)),
    Mistake("stray consume-ok", 503, on_1("basic.consume-ok", consumer_tag="tag")),
    Mistake("server-only method", 503, on_1("queue.declare-ok")),
    Mistake("connection method on a channel", 503, on_1("connection.open", vhost="/")),
    Mistake("method in place of a header", 505, PUBLISH + on_1("basic.qos")),
    Mistake("close in place of a body", 505, PUBLISH + header_frame(1, 5) + on_1("channel.close")),
    Mistake("close-ok in place of a body", 505, PUBLISH + header_frame(1, 5) + on_1("channel.close-ok")),
    Mistake("body longer than declared", 505, PUBLISH + header_frame(1, 2) + frame(BODY, 1, b"long") + PUBLISH),
    Mistake("content of another class", 505, with_header(b"\x00\x32" + header_payload(0)[2:])),
    Mistake("content with a weight", 505, with_header(b"\x00\x3c\x00\x01" + header_payload(0)[4:])),
    Mistake("body before header", 505, PUBLISH + frame(BODY, 1, b"early")),
    Mistake("header with no publish", 505, header_frame(1, 0)),
    Mistake("body with no publish", 505, frame(BODY, 1, b"stray")),
    Mistake("empty body after size 0", 505, PUBLISH + header_frame(1, 0) + frame(BODY, 1)),
    Mistake("heartbeat on a channel", 505, frame(HEARTBEAT, 1)),
    Mistake("frame above frame_max", 501, PUBLISH + header_frame(1, 9000) + frame(BODY, 1, bytes(9000))),
    Mistake("bad end byte", 501, frame(METHOD, 1, QOS, end=0)),
    Mistake("unknown frame type", 501, frame(7, 1, b"what")),
    Mistake("method too short", 501, frame(METHOD, 1, QOS[:-2])),
    Mistake("method with trailing bytes", 501, frame(METHOD, 1, QOS + b"more")),
    Mistake("bad UTF-8 in a queue name", 501, on_1("queue.declare", queue=NOT_UTF8, durable=True)),
    Mistake("bad UTF-8 in a passive queue name", 501, on_1("queue.declare", queue=NOT_UTF8, passive=True)),
    Mistake("bad UTF-8 in an exchange name", 501, on_1("exchange.declare", exchange=NOT_UTF8, type="direct")),
    Mistake("bad UTF-8 in an exchange type", 501, on_1("exchange.declare", exchange="x", type=NOT_UTF8)),
    Mistake(
        "bad UTF-8 in a binding key",
        501,
        on_queue("classic", "queue.bind", exchange="amq.direct", routing_key=NOT_UTF8),
    ),
    Mistake("bad UTF-8 in a consumer tag", 501, on_queue("classic", "basic.consume", consumer_tag=NOT_UTF8)),
    Mistake("bad UTF-8 in a close text", 501, on_1("channel.close", reply_text=NOT_UTF8)),
    Mistake("unknown class", RESET, frame(METHOD, 1, b"\x03\xe7\x00\x0a")),
    Mistake("unknown method", RESET, frame(METHOD, 1, b"\x00\x3c\x03\xe7")),
    Mistake(
        "malformed arguments", RESET, on_1("queue.declare", queue="q", passive=True, arguments=b"\x01kS\0\0\0\x09")
    ),
    Mistake("NaN in arguments", RESET, on_1("queue.bind", queue="q", exchange="amq.match", arguments={"k": math.nan})),
    Mistake("malformed headers", 541, with_headers(b"\x01kS\0\0\0\x09")),
    Mistake("malformed nested headers", 541, with_headers({"k": [Raw(b"F" + long_string(b"\x01k?"))]})),
    Mistake("field type U", 541, with_headers({"k": Raw(b"U\0\1")})),
    Mistake("NaN in a header", 541, with_headers({"k": math.nan})),
    Mistake("infinity in a header", 541, with_headers({"k": Raw(b"f\x7f\x80\0\0")})),
    Mistake("properties too short", 541, with_header(header_payload(0, content_type="text/plain")[:-3])),
    Mistake("properties with trailing bytes", 541, with_header(header_payload(0, content_type="a/b") + b"more")),
    Mistake("immediate", 540, on_1("basic.publish", immediate=True) + header_frame(1, 0)),
    Mistake("prefetch_size", 540, on_1("basic.qos", prefetch_size=1)),
    Mistake("flow off", 540, on_1("channel.flow", active=False)),
    Mistake("recover without requeue", 540, on_1("basic.recover")),
    Mistake("recover-async without requeue", 540, on_1("basic.recover-async")),
    Mistake("global prefetch on a quorum queue", 540, on_queue("quorum", "basic.consume", prefetch=GLOBAL_PREFETCH)),
    Mistake("global prefetch on a stream", 540, on_queue("stream", "basic.consume", prefetch=GLOBAL_PREFETCH)),
    Mistake("delete a quorum queue if unused", 540, on_queue("quorum", "queue.delete", if_unused=True)),
    Mistake("delete a quorum queue if empty", 540, on_queue("quorum", "queue.delete", if_empty=True)),
    Mistake("no-ack on a stream", 540, on_queue("stream", "basic.consume", PREFETCH, no_ack=True)),
    Mistake("get from a stream", 540, on_queue("stream", "basic.get")),
    Mistake("purge a stream", 540, on_queue("stream", "queue.purge")),
    Mistake("nack on a stream", 540, after_a_stream_delivery("basic.nack", delivery_tag=1), SURVIVES),
    Mistake("consumer tag in use", 530, reuse_consumer_tag),
    Mistake("more channels than channel_max", 530, too_many_channels),
    Mistake("unknown exchange type", 503, on_1("exchange.declare", exchange="x", type="unheard-of"), SURVIVES),
    Mistake("invalid stream offset", 541, consume_stream(**{"x-stream-offset": "sideways"})),
    Mistake("invalid stream age", 541, declare(**{"x-queue-type": "stream", "x-max-age": "forever"})),
    Mistake("made-up reply address", 541, on_1("queue.declare", queue="amq.rabbitmq.reply-to.a.b", passive=True)),
    Mistake("recover on a stream", 541, after_a_stream_delivery("basic.recover", requeue=True), SURVIVES),
    Mistake("invalid x-credit", 541, on_queue("classic", "basic.consume", arguments={"x-credit": "x"}), SURVIVES),
    Mistake("invalid master locator", 541, declare(**{"x-queue-master-locator": "nowhere"}), SURVIVES),
    Mistake(
        "publish to a made-up reply address",
        541,
        on_1("basic.publish", routing_key="amq.rabbitmq.reply-to.a.b") + header_frame(1, 0),
        SURVIVES,
    ),
    Mistake("decimal header to a stream", 541, to_a_stream(headers={"price": DECIMAL})),
    Mistake("nested decimal to a stream", SURVIVES, to_a_stream(headers={"x-prices": [DECIMAL]}), 541),
    Mistake("number as a stream filter value", SURVIVES, to_a_stream(headers={"x-stream-filter-value": 7}), 541),
    Mistake("long stream filter value", SURVIVES, to_a_stream(headers={"x-stream-filter-value": "a" * 4097}), 541),
    Mistake("longest stream filter value", SURVIVES, to_a_stream(headers={"x-stream-filter-value": "a" * 4096})),
    Mistake("false UUID as a message id", SURVIVES, to_a_stream(message_id=FALSE_UUID), 541),
    Mistake("false UUID as a correlation id", SURVIVES, to_a_stream(correlation_id=FALSE_UUID), 541),
    Mistake("true UUID as a message id", SURVIVES, to_a_stream(message_id=uuid.uuid4().urn)),
    Mistake("made-up AMQP 1.0 section", SURVIVES, to_a_stream(headers={"x-amqp-1.0-properties": "x"}), 541),
    Mistake("made-up AMQP 1.0 body", SURVIVES, to_a_stream(type="amqp-1.0"), 541),
    Mistake("bad UTF-8 in reply_to for a stream", SURVIVES, to_a_stream(reply_to=NOT_UTF8), 541),
    Mistake(
        "long non-ASCII name of a missing queue", SURVIVES, on_1("queue.declare", queue=LONG_NAME, passive=True), 541
    ),
    Mistake("long non-ASCII name in a binding", SURVIVES, on_queue("classic", "queue.bind", exchange=LONG_NAME), 541),
    Mistake("long non-ASCII exchange", SURVIVES, on_1("basic.publish", exchange=LONG_NAME) + header_frame(1, 0), 541),
    Mistake("long non-ASCII user_id", SURVIVES, PUBLISH + header_frame(1, 0, user_id=LONG_NAME), 541),
]
