"""A Celery application with rpc results. Run as a script, it calls a worker and prints what it saw."""

import json
import os
import queue
import threading
import time

from celery import Celery

HEARTBEAT = 3
PATIENCE = 60

app = Celery("celery_app", broker=os.environ["BROKER_URL"], backend="rpc://")
app.conf.update(
    broker_heartbeat=HEARTBEAT,
    broker_transport_options={"confirm_publish": True},
    # A worker that reconnected by itself would hide a connection that the proxy dropped.
    broker_connection_retry=False,
    broker_connection_retry_on_startup=False,
    worker_send_task_events=True,
    task_acks_late=True,
)


@app.task(name="add")
def add(left, right):
    return left + right


def watch(succeeded, listening):
    with app.connection() as connection:
        handlers = {"task-succeeded": lambda event: succeeded.put(event["result"]), "*": lambda _: listening.set()}
        app.events.Receiver(connection, handlers=handlers).capture()


def main():
    succeeded, listening = queue.Queue(), threading.Event()
    threading.Thread(target=watch, args=(succeeded, listening), daemon=True).start()
    listening.wait(PATIENCE)
    results = [call.get(PATIENCE) for call in [add.delay(n, n) for n in range(5)]]
    time.sleep(3 * HEARTBEAT)  # Idle for longer than either side tolerates silence.
    results.append(add.delay(20, 22).get(PATIENCE))
    print(json.dumps({"results": results, "events": [succeeded.get(timeout=PATIENCE) for _ in results]}))


if __name__ == "__main__":
    main()
