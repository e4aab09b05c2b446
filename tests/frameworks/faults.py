"""The matrix's columns. Each begins with every worker held in a job and its prefetch full, and ends with the gate open.

A cut link and a drain meet long jobs, which outlast the recovery. The other faults meet short ones, which end in the
outage. Each step waits for the one before, so the counts do not depend on who is faster.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from harness import PATIENCE, TO_BROKER, TO_PROXY
from harness.outage import plugin

from .stage import Stage, comes_true

GIVE_UP_AFTER = 5
# Longer than a library waits to reconnect or keeps trying to send, so that each meets the outage.
OUTAGE = 9
# Longer than the proxy gives a client to settle what it holds. With the 5 s that the Java client waits to reconnect, it
# is also longer than the 10 s after which that drops what it had prefetched.
LONG_JOB = 5


class TooSlow(Exception):
    """A delayed job came due before the fault had been noticed, so the trial shows nothing."""


@dataclass(frozen=True)
class Fault:
    title: str
    play: Callable[[Stage], None]
    start_proxy: Callable[[Stage], object] = lambda stage: stage.start_proxy(stage.relay.url)
    # It strikes every trial on the broker.
    shared: bool = False


def _strand(stage: Stage, way: str, method: str) -> None:
    stage.relay.before(way, method, lambda link: link.hold(way))
    stage.desk.order(1)
    stage.require(lambda: stage.relay.triggered, f"{method} to be on its way")
    stage.settle()


def _strand_publish(stage: Stage) -> None:
    _strand(stage, TO_BROKER, "basic.publish")


def _strand_confirm(stage: Stage) -> None:
    _strand(stage, TO_PROXY, "basic.ack")


def _let_it_sink_in(stage: Stage) -> None:
    stage.desk.note("the fault has struck")
    stage.settle()
    if time.monotonic() > stage.due:
        raise TooSlow("the delayed jobs came due before the fault")


def _begin_outage(stage: Stage) -> None:
    stage.relay.refuse()
    stage.relay.cut()
    _let_it_sink_in(stage)
    stage.desk.set_gate(is_open=True)
    stage.desk.order(3)
    stage.settle()


def _end_outage(stage: Stage) -> None:
    # A library that keeps its publisher waiting never comes to rest.
    comes_true(lambda: stage.desk.publisher_rests, OUTAGE)
    stage.settle()
    stage.desk.note("the outage ends")
    stage.relay.resume()


def _finish_long_jobs(stage: Stage) -> None:
    stage.desk.order(3)
    # If the proxy closes a worker meanwhile, the jobs must outlast that recovery too.
    for _ in range(3):
        if not stage.row.blocks:
            stage.wait_for_workers()
        consumers = stage.vhost.consumers()
        time.sleep(LONG_JOB)
        stage.settle()
        if stage.vhost.consumers() == consumers:
            break
    stage.desk.set_gate(is_open=True)


def cut(stage: Stage) -> None:
    (_strand_confirm if stage.row.confirms else _strand_publish)(stage)
    stage.relay.cut()
    _let_it_sink_in(stage)
    _finish_long_jobs(stage)


def restart(stage: Stage) -> None:
    broker, meeting = stage.venue.broker, stage.venue.meeting
    _strand_publish(stage)
    stage.relay.refuse()
    if meeting.wait() == 0:
        broker.stop_app()
    meeting.wait()
    stage.settle()
    try:
        # A broker resets its sockets after its 320, which the relay would turn into a gentle close.
        _begin_outage(stage)
    finally:
        if meeting.wait() == 0:
            broker.start_app()
        meeting.wait()
    _end_outage(stage)


def long_outage(stage: Stage) -> None:
    # One in flight without confirms would have its client closed at once, and nothing would be left to give up on.
    if stage.row.confirms:
        _strand_confirm(stage)
    _begin_outage(stage)
    time.sleep(GIVE_UP_AFTER)
    stage.settle()
    stage.desk.order(2)
    time.sleep(OUTAGE)
    _end_outage(stage)


def empty(stage: Stage) -> None:
    stage.forgotten = set(stage.desk.sent)
    if stage.row.confirms:
        _strand_publish(stage)
    _begin_outage(stage)
    stage.vhost.wipe()
    _end_outage(stage)


def _start_with_spare(stage: Stage) -> None:
    spare = stage.add_relay()
    proxy = stage.start_proxy(None, f'upstream = ["{stage.relay.url}", "{spare.url}"]')
    proxy.control("drain", f"127.0.0.1:{spare.port}")
    stage.spare = spare


def drain(stage: Stage) -> None:
    _strand_publish(stage)
    if stage.proxy:
        stage.proxy.control("drain", "--undo", f"127.0.0.1:{stage.spare.port}")
        stage.proxy.control("drain", f"127.0.0.1:{stage.relay.port}")
    else:
        stage.vhost.close_connections()
    _let_it_sink_in(stage)
    stage.relay.resume()
    _finish_long_jobs(stage)
    if stage.proxy:
        assert comes_true(lambda: not stage.relay.open_links, 2 * PATIENCE), "the drain never ended"


FAULTS = {
    "cut": Fault("Cut link", cut),
    "restart": Fault("Restart", restart, shared=True),
    "outage": Fault(
        "Long outage",
        long_outage,
        lambda stage: stage.start_proxy(stage.relay.url, plugin("reconnect", give_up_after=GIVE_UP_AFTER)),
    ),
    "empty": Fault("Empty broker", empty),
    "drain": Fault("Drain", drain, _start_with_spare),
}
