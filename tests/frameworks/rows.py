"""The matrix's rows: how to start each library's programs, and what the driver must know of it."""

import sys
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
JARS = ":".join(f"/usr/share/java/{name}.jar" for name in ("amqp-client", "slf4j-api", "slf4j-nop"))

Command = tuple[str, ...]


@dataclass(frozen=True)
class Row:
    title: str
    publisher: Command
    worker: Command
    prefetch: int = 3
    # Of each worker.
    consumers: int = 1
    confirms: bool = True
    # Its workers hold jobs that are due later.
    delays: bool = False
    # Its workers read their socket only between jobs, so they cannot recover while one runs.
    blocks: bool = False
    # A process that ends is started again, as a web server or a supervisor would do.
    restarts_publisher: bool = False
    restarts_workers: bool = False


def _roles(*command: str) -> tuple[Command, Command]:
    return (*command, "publish"), (*command, "work")


PYTHON = sys.executable
ROWS = {
    "celery": Row(
        "Celery",
        (PYTHON, "with_celery.py"),
        (PYTHON, "-m", "celery", "-A", "with_celery", "worker", "--concurrency=1", "--hostname={name}@test"),
        confirms=False,
        delays=True,
    ),
    "dramatiq": Row(
        "dramatiq",
        (PYTHON, "with_dramatiq.py"),
        (PYTHON, "-m", "dramatiq", "with_dramatiq", "--processes=1", "--threads=1"),
        consumers=2,
        confirms=False,
        delays=True,
    ),
    "bunny": Row("Bunny", *_roles("ruby", "with_bunny.rb")),
    "connection-manager": Row("amqp-connection-manager", *_roles("node", "with_connection_manager.js")),
    "aio-pika": Row("aio-pika", *_roles(PYTHON, "with_aio_pika.py")),
    "java": Row("Java client", *_roles("java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "WithJavaClient")),
    "php": Row(
        "php-amqplib", *_roles("php", "with_php_amqplib.php"), confirms=False, blocks=True, restarts_publisher=True
    ),
    # The work queue of RabbitMQ's tutorial, with its prefetch.
    "pika": Row(
        "pika, no recovery code",
        *_roles(PYTHON, "with_pika.py"),
        prefetch=1,
        blocks=True,
        restarts_publisher=True,
        restarts_workers=True,
    ),
}
