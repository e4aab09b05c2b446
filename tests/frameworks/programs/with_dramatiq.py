"""dramatiq with its defaults: no confirms, and a few retries of a send. A script publishes."""

import dramatiq
import driver
from dramatiq.brokers.rabbitmq import RabbitmqBroker

dramatiq.set_broker(RabbitmqBroker(url=driver.URL))
job = dramatiq.actor(queue_name="jobs")(driver.run_job)

if __name__ == "__main__":
    driver.publish(lambda number, delay: job.send_with_options(args=(number,), delay=delay * 1000 or None))
