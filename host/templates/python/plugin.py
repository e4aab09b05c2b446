# mypy: disable-error-code="import-not-found"
"""Import everything here at the top: once the plugin is built, there are no files to import from."""

import json

import batching
from componentize_py_types import Err
from wit_world.exports import lifecycle, messages
from wit_world.imports import types

settings = {"max_size": 1 << 20}

# Built once: building a verdict for each message would double the filter's cost.
CHECKED = messages.MessageVerdict_Change(
    messages.Change(
        set_headers=[types.Field("checked-by", types.Value_Text("{{name}}"))],
        remove_headers=[],
        exchange=None,
        routing_key=None,
        properties=None,
        body=None,
    )
)


class Lifecycle:
    def configure(self, config: str) -> lifecycle.Subscriptions:
        for key, value in json.loads(config).items():
            if key not in settings:
                raise Err(f"unknown setting `{key}`")
            if type(value) is not int:
                raise Err(f"{key}: expected a whole number")
            settings[key] = value
        return lifecycle.Subscriptions(
            publishes=lifecycle.MessageParts(properties=False, body=False),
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


class Messages(batching.Batches):
    def on_publish(self, message: messages.Message) -> messages.MessageVerdict:
        if message.size > settings["max_size"]:
            print(f"rejected {message.size} bytes for {message.routing_key}")
            reply = types.Reply(406, "the message is too large")
            return messages.MessageVerdict_Reject(messages.Rejection(reply, requeue=False))
        return CHECKED

    def on_delivery(self, message: messages.Message, delivery: messages.Delivery) -> messages.MessageVerdict:
        return messages.MessageVerdict_Forward()


Batches = Messages
