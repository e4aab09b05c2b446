"""pika works through each policy that acts, while a link is lost, the policy is swapped or the proxy is killed."""

import contextlib
import threading
import time

import pika
import pytest

from harness import eventually, unique
from harness.outage import lose_links, plugin

pytestmark = pytest.mark.both_brokers

JOBS = 120
CHAOS = [{"action": action, "probability": 0.05} for action in ["nack", "redeliver"]] + [
    {"action": "delay", "probability": 0.05, "max_delay": "50ms"},
    *({"action": action, "probability": 0.01} for action in ["cancel", "close-channel", "close-connection"]),
]
# What shows that the policy was at work.
METRICS = {
    "compat": "declares_total",
    "retry": "retried_total",
    "delay": "delayed_total",
    "deduplicate": "dropped_total",
    "login": "logins_total",
    "chaos": "injected_total",
}


class Application:
    """A publisher that sends again what was not confirmed, and a worker. Both connect again after any error."""

    def __init__(self, policy, ports, login):
        self.policy, self.ports, self.login = policy, ports, pika.PlainCredentials(*login)
        self.queue = unique("jobs")
        self.sent, self.allowed, self.done, self.routes = 0, JOBS // 2, set(), set()
        self.exchange = self.queue if policy == "delay" else ""
        self.stopping = threading.Event()

    def supervise(self, port, work):
        while not self.stopping.is_set():
            parameters = pika.ConnectionParameters("127.0.0.1", port, credentials=self.login)
            with contextlib.suppress(pika.exceptions.AMQPError), pika.BlockingConnection(parameters) as connection:
                channel = connection.channel()
                channel.queue_declare(self.queue, durable=self.policy != "compat")
                if self.exchange:
                    arguments = {"x-delayed-type": "direct"}
                    channel.exchange_declare(self.exchange, "x-delayed-message", durable=True, arguments=arguments)
                    channel.queue_bind(self.queue, self.exchange)
                work(channel)
            time.sleep(0.05)

    def publish(self, channel):
        channel.confirm_delivery()
        while not self.stopping.wait(0.005):
            if self.sent < self.allowed:
                properties = pika.BasicProperties(message_id=str(self.sent), delivery_mode=2, headers={"x-delay": 200})
                for _ in range(2 if self.policy == "deduplicate" else 1):
                    channel.basic_publish(self.exchange, self.queue, b"job", properties)
                self.sent += 1

    def work(self, channel):
        channel.basic_qos(prefetch_count=10, global_qos=self.policy == "compat")
        for delivery, properties, _ in channel.consume(self.queue, inactivity_timeout=0.1):
            if self.stopping.is_set():
                return
            if delivery and self.policy == "retry" and "x-amqplug-retry-v1-tries" not in properties.headers:
                channel.basic_nack(delivery.delivery_tag)
            elif delivery:
                self.routes.add((delivery.exchange, delivery.routing_key))
                self.done.add(int(properties.message_id))
                channel.basic_ack(delivery.delivery_tag)

    @contextlib.contextmanager
    def running(self):
        roles = zip(self.ports, [self.publish, self.work], strict=True)
        threads = [threading.Thread(target=self.supervise, args=role, daemon=True) for role in roles]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            self.stopping.set()
            for thread in threads:
                thread.join(10)


@pytest.fixture
def config(policy, bcrypt_line):
    settings = {
        "retry": {"rules": [{"queue": "*", "delays": ["200ms"] * 5}]},
        "login": {
            "passwords": bcrypt_line("app", "secret"),
            "rules": [{"broker_user": "guest", "broker_password": "guest"}],
        },
        "chaos": {"seed": 1, "rules": CHAOS},
    }
    return plugin(policy, **settings.get(policy, {}))


@pytest.mark.parametrize("fault", ["lost link", "swap", "kill", "one of two is killed"])
@pytest.mark.parametrize("policy", METRICS)
def test_no_message_is_lost(start_proxy, relay, node, policy, config, fault):
    proxy = start_proxy(config, workers=2)
    proxies = [proxy, start_proxy(config) if fault == "one of two is killed" else proxy]
    login = ("app", "secret") if policy == "login" else ("guest", "guest")
    with Application(policy, [it.port for it in proxies], login).running() as application:
        metric = f"amqplug_plugin_{policy}_{METRICS[policy]}"
        eventually(lambda: application.done and sum(it.metric(metric) for it in proxies), "the policy to act")
        application.allowed = JOBS - 1
        if fault == "lost link":
            lose_links(proxy, relay)
        elif fault == "swap":
            proxy.control("plugin", "load", policy)
        else:
            proxy.kill()
            start_proxy(config, port=proxy.port)
        application.allowed = JOBS
        eventually(lambda: application.done == set(range(JOBS)), "every job to be done", 90)
    assert application.routes == {(application.exchange, application.queue)}
    with node.connect() as client:
        client.channel().call("queue.delete", queue=application.queue)
