# mypy: disable-error-code="import-not-found"
"""Masks chosen fields, at any depth, in JSON messages before they reach the broker."""

import json
import random
import time

from componentize_py_types import Err
from wit_world.exports import lifecycle, messages
from wit_world.imports import types

MASK = "[redacted]"

secret_fields: set[str] = set()


class Lifecycle:
    def configure(self, config: str) -> lifecycle.Subscriptions:
        settings = json.loads(config)
        fields = settings.pop("fields", ["password"])
        if settings:
            raise Err(f"unknown setting `{next(iter(settings))}`")
        if not isinstance(fields, list) or not all(isinstance(field, str) for field in fields):
            raise Err("fields: expected a list of names")
        secret_fields.update(fields)
        return lifecycle.Subscriptions(
            publishes=lifecycle.MessageParts(properties=True, body=True),
            deliveries=None,
            clients=False,
            methods=[],
            closes=False,
            cancels=False,
            links=False,
            tick_every=None,
        )

    def tick(self) -> None:
        pass


class Messages:
    def on_publish(self, message: messages.Message) -> messages.MessageVerdict:
        if not (message.metadata.properties.content_type or "").startswith("application/json"):
            return messages.MessageVerdict_Forward()
        masked: set[str] = set()

        def mask(pairs: list[tuple[str, object]]) -> dict[str, object]:
            masked.update(name for name, _ in pairs if name in secret_fields)
            return {name: MASK if name in secret_fields else value for name, value in pairs}

        try:
            document = json.loads(message.body, object_pairs_hook=mask)
        except (ValueError, RecursionError):
            # What cannot be read cannot be shown to hold no secret.
            reply = types.Reply(406, "the body is not JSON")
            return messages.MessageVerdict_Reject(messages.Rejection(reply, requeue=False))
        if not masked:
            return messages.MessageVerdict_Forward()

        # The id ties the message to its line in the log.
        redaction = f"{random.getrandbits(64):016x}"
        print(f"redaction {redaction}: masked {', '.join(sorted(masked))} for {message.routing_key}")
        headers = [
            types.Field("x-redaction-id", types.Value_Text(redaction)),
            types.Field("x-redacted-at", types.Value_Integer(int(time.time()))),
        ]
        body = json.dumps(document).encode()
        change = messages.Change(
            body=body, set_headers=headers, remove_headers=[], exchange=None, routing_key=None, properties=None
        )
        return messages.MessageVerdict_Change(change)

    def on_delivery(self, message: messages.Message, delivery: messages.Delivery) -> messages.MessageVerdict:
        return messages.MessageVerdict_Forward()
