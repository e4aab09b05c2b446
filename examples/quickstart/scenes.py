"""What the tour shows. The clients are plain pika, with no recovery code."""

import contextlib
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any

import pika
from pika import frame, spec
from services import PATIENCE, Proxy, TourError, wait_for


class Scenes:
    def __init__(self, proxy: Proxy, parameters: pika.URLParameters) -> None:
        self.proxy, self.parameters = proxy, parameters
        self.queue = f"amqplug-quickstart-{uuid.uuid4().hex[:8]}"
        # This one connection stays open from the first scene to the last.
        self.connection = pika.BlockingConnection(parameters)
        self.channel = self.connection.channel()
        self.received: list[str] = []

    def publish(self, text: str) -> None:
        """Connects, publishes one confirmed message and leaves, as a PHP request does."""
        with pika.BlockingConnection(self.parameters) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_publish("", self.queue, text.encode(), pika.BasicProperties(delivery_mode=2))

    def start_worker(self) -> str:
        def work(channel: Any, delivery: Any, _properties: Any, body: bytes) -> None:
            self.received.append(body.decode())
            channel.basic_ack(delivery.delivery_tag)

        return str(self.channel.basic_consume(self.queue, work))

    def receive(self, text: str) -> None:
        wait_for(f"the message {text!r}", lambda: text in self.received, self.connection.sleep)

    def show_metric(self, name: str) -> None:
        wait_for(f"{name} to rise", lambda: self.proxy.metric(name))
        print(f"   metric: {name} {self.proxy.metric(name)}")

    def pooling(self) -> None:
        # The expiry removes the queue even if the tour is interrupted.
        self.channel.queue_declare(self.queue, durable=True, arguments={"x-expires": 600_000})
        self.channel.basic_qos(prefetch_count=10)
        for number in range(1, 101):
            self.publish(f"order {number}")
        clients, dials = self.proxy.metric("amqplug_clients_accepted_total"), self.proxy.metric("amqplug_dials_total")
        print("   100 publishers connected, sent one confirmed message each, and left.")
        print(f"   Connections made to the proxy: {clients}. Connections made to the broker: {dials}.")
        worker = self.start_worker()
        self.receive("order 100")
        self.channel.basic_cancel(worker)
        print(f"   A worker received {len(self.received)} messages.")

    def close_dedup(self) -> None:
        with contextlib.closing(CarelessClient(self.parameters)) as client:
            client.ask(1, spec.Channel.Open(), spec.Channel.OpenOk)
            client.ask(1, spec.Queue.Declare(queue=self.queue, passive=True), spec.Queue.DeclareOk)
            for _ in range(2):
                client.ask(1, spec.Channel.Close(200, "done", 0, 0), spec.Channel.CloseOk)
        print("   A client closed its channel twice. RabbitMQ drops a connection for that; here it got close-ok.")
        self.channel.queue_declare(self.queue, passive=True)
        print("   Its neighbour is still connected.")
        self.show_metric("amqplug_plugin_close_dedup_suppressed_total")

    def consumer_reaper(self) -> None:
        held: list[object] = []
        self.publish("invoice 7")
        with pika.BlockingConnection(self.parameters) as hung:
            channel = hung.channel()
            channel.basic_consume(self.queue, lambda *delivery: held.append(delivery))
            wait_for("a delivery", lambda: held, hung.sleep)
            print("   A worker took 'invoice 7' and hung, with its connection open.")
            wait_for("the reaper", lambda: channel.is_closed, hung.sleep)
            print("   The proxy closed its channel, which put the message back.")
            self.start_worker()
            self.receive("invoice 7")
        print("   A healthy worker received 'invoice 7'.")
        self.show_metric("amqplug_plugin_consumer_reaper_reaped_total")

    def reconnect(self, outage: Callable[[], None]) -> None:
        outage()
        self.publish("after the outage")
        self.receive("after the outage")
        print("   That same worker, on the same connection and channel, received 'after the outage'.")
        self.show_metric("amqplug_plugin_reconnect_clients_restored_total")

    def retry(self) -> None:
        queue, channel, started = f"{self.queue}.jobs", self.connection.channel(), time.monotonic()

        def fail(_channel: Any, delivery: Any, properties: Any, body: bytes) -> None:
            tries = (properties.headers or {}).get("x-amqplug-retry-v1-tries", 0)
            print(f"   After {time.monotonic() - started:.1f} s, try {tries + 1} of {body.decode()!r} failed.")
            channel.basic_nack(delivery.delivery_tag, requeue=True)

        channel.queue_declare(queue, durable=True, arguments={"x-expires": 600_000})
        channel.basic_consume(queue, fail)
        channel.basic_publish("", queue, b"poison")
        metric = "amqplug_plugin_retry_parked_total"
        wait_for("the job to be parked", lambda: self.proxy.metric(metric), self.connection.sleep)
        parked = channel.basic_get(f"{queue}.parked", auto_ack=True)[2] or b""
        print(f"   The queue of parked jobs now has {parked.decode()!r}.")
        self.show_metric(metric)
        channel.close()
        waits = [f"amqplug.retry.v1.{queue}.{delay}ms" for delay in (500, 1000)]
        for name in [queue, f"{queue}.parked", *waits]:
            self.channel.queue_delete(name)
        for name in [f"amqplug.retry.v1.{queue}.back", *waits]:
            self.channel.exchange_delete(name)

    def delay(self) -> None:
        self.channel.exchange_declare("reminders", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
        self.channel.queue_bind(self.queue, "reminders")
        started = time.monotonic()
        for seconds in (2, 1):
            properties = pika.BasicProperties(headers={"x-delay": seconds * 1000})
            self.channel.basic_publish("reminders", "", f"in {seconds} s".encode(), properties)
        print("   Two messages went to an x-delayed-message exchange, which this broker has no plugin for.")
        for text in ("in 1 s", "in 2 s"):
            self.receive(text)
            print(f"   After {time.monotonic() - started:.1f} s, the worker received {text!r}.")
        self.show_metric("amqplug_plugin_delay_delivered_total")

    def finish(self) -> None:
        self.channel.queue_delete(self.queue)
        self.connection.close()


class CarelessClient:
    """Sends frames by hand, because pika itself refuses to close a channel twice."""

    def __init__(self, parameters: pika.URLParameters) -> None:
        self.socket = socket.create_connection((parameters.host, parameters.port), PATIENCE)
        self.unread = b""
        self.socket.sendall(frame.ProtocolHeader().marshal())
        self.expect(spec.Connection.Start)
        credentials: Any = parameters.credentials
        login = f"\0{credentials.username}\0{credentials.password}"
        tune = self.ask(0, spec.Connection.StartOk({}, "PLAIN", login), spec.Connection.Tune)
        self.socket.sendall(frame.Method(0, spec.Connection.TuneOk(tune.channel_max, tune.frame_max, 0)).marshal())
        self.ask(0, spec.Connection.Open(parameters.virtual_host), spec.Connection.OpenOk)

    def ask(self, channel: int, method: Any, reply: type) -> Any:
        self.socket.sendall(frame.Method(channel, method).marshal())
        return self.expect(reply)

    def expect(self, reply: type) -> Any:
        while True:
            length, received = frame.decode_frame(self.unread)
            if received is not None:
                break
            data = self.socket.recv(65536)
            if not data:
                raise TourError(f"the proxy hung up instead of sending {reply.__name__}")
            self.unread += data
        self.unread = self.unread[length:]
        if not isinstance(received, frame.Method) or not isinstance(received.method, reply):
            raise TourError(f"expected {reply.__name__}, received {received}")
        return received.method

    def close(self) -> None:
        self.socket.close()
