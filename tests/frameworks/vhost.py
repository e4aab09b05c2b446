"""One trial's vhost, as the broker sees it."""

import re

from harness import Broker, unique
from harness.broker import erlang_binary

# dramatiq keeps its delayed jobs in the second.
QUEUES = '[<<"jobs">>, <<"jobs.DQ">>]'


class Vhost:
    def __init__(self, broker: Broker) -> None:
        self.name = unique("matrix")
        self._broker = broker
        self._name = erlang_binary(self.name)
        broker.add_vhost(self.name)

    def delete(self) -> None:
        self._broker.delete_vhost(self.name)

    def wipe(self) -> None:
        self.delete()
        self._broker.add_vhost(self.name)

    def close_connections(self) -> None:
        """With 320, as an operator does before work on a node."""
        chosen = f"(catch rabbit_reader:info(P, [vhost])) == [{{vhost, {self._name}}}]"
        close = 'catch rabbit_networking:close_connection(P, "maintenance")'
        self._broker.eval(f"[{close} || P <- rabbit_networking:local_connections(), {chosen}], ok")

    def consumers(self) -> set[str]:
        """Each consumer of jobs, by its channel's process, so that one that has come back is another."""
        queue = "element(4, proplists:get_value(queue_name, C))"
        channel = "erlang:phash2({proplists:get_value(channel_pid, C), " + queue + "}, 1 bsl 32)"
        every = f"C <- rabbit_amqqueue:consumers_all({self._name})"
        return set(self._numbers(f"[{channel} || {every}, lists:member({queue}, {QUEUES})]"))

    def messages(self) -> int:
        return self._total("messages")

    def unacked(self) -> int:
        return self._total("messages_unacknowledged")

    def _total(self, item: str) -> int:
        every = f"[{{name, Q}}, {{{item}, N}}] <- rabbit_amqqueue:info_all({self._name}, [name, {item}])"
        return sum(map(int, self._numbers(f"[N || {every}, lists:member(element(4, Q), {QUEUES})]")))

    def _numbers(self, expression: str) -> list[str]:
        # A list of small numbers would be printed as text.
        return re.findall(r"\d+", self._broker.eval(f"list_to_tuple({expression})"))
