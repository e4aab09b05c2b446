"""Celery with late acks, and otherwise its defaults: no confirms, and a few retries of a send. A script publishes."""

import driver
from celery import Celery

app = Celery("with_celery", broker=driver.URL)
app.conf.update(task_default_queue="jobs", task_acks_late=True, worker_prefetch_multiplier=driver.PREFETCH)
job = app.task(name="job")(driver.run_job)

if __name__ == "__main__":
    driver.publish(lambda number, delay: job.apply_async([number], countdown=delay or None))
