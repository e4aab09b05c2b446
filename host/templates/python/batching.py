# mypy: disable-error-code="import-not-found"
"""Lets the proxy show the filter many publishes in one call, which costs a third of a call for each."""

from abc import ABC, abstractmethod
from itertools import islice
from typing import Self

from wit_world.exports.messages import Message, MessageVerdict, MessageVerdict_Change, MessageVerdict_Forward
from wit_world.imports.batch_verdicts import edit_headers, forward, repeat
from wit_world.imports.types import Value_Real


class Batches(ABC):
    _instance: Self | None = None

    def __new__(cls) -> Self:
        """Each exported interface gets an instance of its class, and both must have the filter's state."""
        if cls._instance is None:
            cls._instance = super().__new__(cls)
        return cls._instance

    @abstractmethod
    def on_publish(self, message: Message) -> MessageVerdict: ...

    def on_publishes(self, client: int, channel: int, routes: str, counts: bytes, sizes: list[int]) -> MessageVerdict:
        """Returns the first verdict that the proxy does not take along the way."""
        on_publish = self.on_publish
        names, next_sizes, last_edit = iter(routes.split("\0")), iter(sizes), None
        for count, exchange, routing_key in zip(counts, names, names, strict=False):
            for size in islice(next_sizes, count):
                verdict = on_publish(Message(client, channel, exchange, routing_key, size, None, None))
                if type(verdict) is MessageVerdict_Forward and forward():
                    last_edit = None
                    continue
                if type(verdict) is not MessageVerdict_Change:
                    return verdict
                change = verdict.value
                if not (change.exchange is change.routing_key is change.properties is change.body is None):
                    return verdict
                # A copy, since a filter may use its objects again.
                edit: list[object] = [*change.remove_headers]
                for field in change.set_headers:
                    edit.append((field.name, type(field.value), getattr(field.value, "value", None)))
                if edit == last_edit:
                    if not repeat():
                        return verdict
                elif edit_headers(change.set_headers, change.remove_headers):
                    # 0.0 and -0.0 are equal and not the same.
                    last_edit = None if any(type(it.value) is Value_Real for it in change.set_headers) else edit
                else:
                    return verdict
        raise AssertionError("the proxy does not take the last verdict of a batch")
