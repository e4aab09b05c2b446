"""A work queue with no recovery code: any error ends the process. Argument: publish or work."""

import sys
from typing import Any

import driver
import pika

channel = pika.BlockingConnection(pika.URLParameters(driver.URL)).channel()
channel.queue_declare("jobs", durable=True)


def on_message(channel: Any, method: Any, properties: Any, body: bytes) -> None:
    driver.run_job(body.decode())
    channel.basic_ack(method.delivery_tag)


if sys.argv[1] == "work":
    channel.basic_qos(prefetch_count=driver.PREFETCH)
    channel.basic_consume("jobs", on_message)
    channel.start_consuming()
else:
    channel.confirm_delivery()
    while True:
        number, _ = driver.ask("next").split()
        channel.basic_publish("", "jobs", number, pika.BasicProperties(delivery_mode=2))
        driver.ask("sent")
