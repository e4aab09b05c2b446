"""One application through one fault, directly or through the proxy, and what came of its jobs."""

import time
from typing import NamedTuple

from harness import PATIENCE

from .faults import Fault
from .stage import RECOVERY_PATIENCE, Stage, comes_true

# How long a job that is nowhere to be seen may take to turn up.
MISSING_FOR = 8


class Counts(NamedTuple):
    # Jobs whose send showed no error, and that never ran to their end.
    lost: int
    # Runs begun beyond a job's first, and those still to come because its message was never settled.
    twice: int
    # Jobs whose send failed at least once, and workers that met an error or ended.
    errors: int
    # Processes that never worked again. Their colleagues would hide that from the other counts.
    stuck: int

    def is_worse_than(self, other: "Counts") -> bool:
        return any(ours > theirs for ours, theirs in zip(self, other, strict=True))


def play(stage: Stage, fault: Fault, proxied: bool, delay: int) -> Counts:
    """`delay` is that of the delayed jobs, in seconds."""
    with stage.venue.starting:
        stage.build()
        if proxied:
            fault.start_proxy(stage)
        stage.start_application()
        _warm_up(stage)
    if fault.shared:
        stage.venue.meeting.wait()
    _fill_workers(stage, delay)

    # A send that fails waits for the workers, or it would race them to an empty broker.
    stage.desk.set_retries(allowed=False)
    stage.retire_consumers()
    fault.play(stage)
    stage.wait_for_workers()
    stage.desk.set_retries(allowed=True)

    _run_dry(stage)
    absent = _call_the_roll(stage) if stage.desk.all_sent else 0
    assert not (proxied and stage.relay.violations), stage.relay.violations
    return _count(stage, absent)


def _warm_up(stage: Stage) -> None:
    desk = stage.desk
    stage.require(stage.all_consume, "the workers to consume")
    desk.order(2)
    stage.require(lambda: len(desk.done) == 2 and not stage.vhost.messages(), "the first jobs to run")


def _fill_workers(stage: Stage, delay: int) -> None:
    desk = stage.desk
    delayed = stage.workers if stage.row.delays else 0
    held = stage.workers * stage.row.prefetch
    desk.set_gate(is_open=False)
    if delayed:
        stage.due = time.monotonic() + delay
    desk.order(delayed, delay)
    # One each first: the Java client takes all that has arrived as a batch, and never drops part of one.
    desk.order(stage.workers)
    stage.require(lambda: len(desk.at_gate) == stage.workers, "each worker to begin a job")
    desk.order(held - stage.workers)

    def full() -> bool:
        # Celery raises its prefetch for each delayed job, but on RabbitMQ 4 that does not reach its consumer.
        return desk.all_sent and stage.vhost.messages() == delayed + held and stage.vhost.unacked() >= held

    stage.require(full, "the workers to hold their jobs")
    stage.settle()
    assert not desk.failed and not desk.troubled, "there was an error before the fault"


def _run_dry(stage: Stage) -> None:
    """Waits until nothing more will run."""
    desk = stage.desk
    began = time.monotonic()
    if stage.row.delays:
        # A worker may hold a copy of which the broker knows nothing. dramatiq looks at its own once a second.
        time.sleep(max(0, stage.due + 2 - began))

    def dry() -> bool:
        still = time.monotonic() - max(began, desk.last_progress)
        if not desk.all_sent or stage.vhost.messages():
            return still > RECOVERY_PATIENCE
        return not _unrun(stage) or still > MISSING_FOR

    while True:
        stage.require(dry, "the jobs to end")
        before = desk.last_progress
        stage.settle()
        if desk.last_progress == before:
            return
        assert time.monotonic() < began + 8 * PATIENCE, "the jobs run without end"


def _call_the_roll(stage: Stage) -> int:
    """Sends more jobs than any but all of the workers can hold, and returns how many workers took none."""
    desk = stage.desk
    desk.set_gate(is_open=False)
    desk.order(stage.workers * stage.row.prefetch)
    comes_true(lambda: len(desk.at_gate) == stage.workers, PATIENCE)
    absent = stage.workers - len(desk.at_gate)
    desk.set_gate(is_open=True)
    _run_dry(stage)
    return absent


def _unrun(stage: Stage) -> set[int]:
    return stage.desk.sent - stage.desk.done - stage.forgotten


def _count(stage: Stage, absent: int) -> Counts:
    desk = stage.desk
    unrun = _unrun(stage)
    repeated = {job: starts - 1 for job, starts in desk.starts.items() if starts > 1}
    left = stage.vhost.messages()
    desk.note(f"never ran: {sorted(unrun)}; ran again: {repeated}; left at the broker: {left}")
    return Counts(
        lost=len(unrun),
        twice=sum(repeated.values()) + max(0, left - len(unrun)),
        errors=len(desk.failed) + len(desk.troubled),
        stuck=absent + (not desk.all_sent),
    )
