"""The quickstart's tour. Start it with ./run, which installs what it needs."""

import argparse
import contextlib
import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pika
from scenes import Scenes
from services import LOOPBACK, STOP_SIGNALS, Proxy, Relay, TourError, start_broker


def ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def interrupt(number: int, _frame: object) -> None:
    ignore_signals()  # A second Ctrl-C must not cut the clean-up short.
    sys.exit(128 + number)


def own_broker(server: str, folder: Path, cleanup: contextlib.ExitStack) -> tuple[int, Callable[[], None]]:
    print("Starting a throwaway RabbitMQ")
    broker = start_broker(server, folder, cleanup)
    print(f"RabbitMQ listens on {LOOPBACK}:{broker.port}")

    def restart() -> None:
        print("   Stopping RabbitMQ")
        broker.stop()
        print("   Starting RabbitMQ again")
        broker.start()

    return broker.port, restart


def given_broker(parameters: pika.URLParameters) -> tuple[int, Callable[[], None]]:
    print(f"Using the broker at {parameters.host}:{parameters.port}")
    try:
        socket.create_connection((parameters.host, parameters.port), 10).close()
    except OSError as error:
        raise TourError(f"cannot reach {parameters.host}:{parameters.port}: {error}") from error
    relay = Relay(parameters.host, parameters.port)

    def cut() -> None:
        print("   The broker is yours, so it is left running. Cutting the proxy's connections to it instead.")
        relay.cut()

    return relay.port, cut


def tour(options: argparse.Namespace, cleanup: contextlib.ExitStack) -> None:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="amqplug-quickstart-")))
    url = os.environ.pop("QUICKSTART_URL", "")
    parameters = pika.URLParameters(url or f"amqp://guest:guest@{LOOPBACK}")
    port, outage = given_broker(parameters) if url else own_broker(options.rabbitmq_server, folder, cleanup)

    config, scheme = Path(__file__).with_name("amqplug.toml").read_text(), "amqp"
    if parameters.ssl_options:
        config, scheme = f"{config}\n[upstream_tls]\nserver_name = {json.dumps(parameters.host)}\n", "amqps"
    (folder / "amqplug.toml").write_text(config)
    proxy = Proxy(options.binary, folder / "amqplug.toml", f"{scheme}://{LOOPBACK}:{port}", folder)
    cleanup.callback(proxy.stop)
    proxy.start()
    print(f"amqplug listens on {LOOPBACK}:{proxy.port}")

    # pika sends heartbeats only while it is called, which it is not during the restart.
    parameters.host, parameters.port, parameters.ssl_options, parameters.heartbeat = LOOPBACK, proxy.port, None, 0
    scenes = Scenes(proxy, parameters)
    steps: list[tuple[str, Callable[[], None]]] = [
        ("Pooling: many clients, few broker connections", scenes.pooling),
        ("close-dedup: a repeated close harms nobody", scenes.close_dedup),
        ("consumer-reaper: a hung worker gives its messages back", scenes.consumer_reaper),
        ("reconnect: a consumer lives through an outage", lambda: scenes.reconnect(outage)),
        ("retry: a failing job backs off, and is parked", scenes.retry),
    ]
    # Its queues serve a whole vhost, so the tour could not safely delete them from a broker that is not its own.
    if not url:
        steps.append(("delay: messages wait in the broker until they are due", scenes.delay))
    proxy.new_log_lines()
    for number, (title, scene) in enumerate(steps, 1):
        print(f"\n{number}. {title}")
        scene()
        for line in proxy.new_log_lines():
            print(f"   log: {line}")
    scenes.finish()
    print("\nThe tour is over. Next: docs/getting-started.md")

    if options.keep:
        print(f"\nPoint a client at {LOOPBACK}:{proxy.port}" + ("" if url else ", as guest with password guest"))
        print(f"Metrics:   http://{LOOPBACK}:{proxy.http_port}/metrics")
        print(f"Live view: {options.binary} top --control-socket {proxy.control_socket}")
        print("Ctrl-C stops everything.")
        signal.pause()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", required=True)
    parser.add_argument("--rabbitmq-server")
    parser.add_argument("--keep", action="store_true")
    options = parser.parse_args()
    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
    try:
        with contextlib.ExitStack() as cleanup:
            try:
                tour(options, cleanup)
            finally:
                ignore_signals()
                print("Stopping what the quickstart started")
    except pika.exceptions.AMQPError as error:
        sys.exit(f"quickstart: {error!r}")
    except (TourError, OSError, ValueError) as error:
        sys.exit(f"quickstart: {error}")


if __name__ == "__main__":
    main()
