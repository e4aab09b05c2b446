"""The methods and properties of AMQP 0-9-1 with RabbitMQ's extensions.

A field is `name:type`. Types: b bit, o octet, s short, l long, q long long, t short string, T long string, F table.
"""

from typing import NamedTuple

_CLOSE = "reply_code:s reply_text:t class_id:s method_id:s"
_TUNE = "channel_max:s frame_max:l heartbeat:s"
_EXCHANGE_BINDING = "ticket:s destination:t source:t routing_key:t nowait:b arguments:F"

_METHODS = {
    ("connection", 10): {
        ("start", 10): "major:o minor:o server_properties:F mechanisms:T locales:T",
        ("start-ok", 11): "client_properties:F mechanism:t response:T locale:t",
        ("secure", 20): "challenge:T",
        ("secure-ok", 21): "response:T",
        ("tune", 30): _TUNE,
        ("tune-ok", 31): _TUNE,
        ("open", 40): "vhost:t capabilities:t insist:b",
        ("open-ok", 41): "known_hosts:t",
        ("close", 50): _CLOSE,
        ("close-ok", 51): "",
        ("blocked", 60): "reason:t",
        ("unblocked", 61): "",
        ("update-secret", 70): "new_secret:T reason:t",
        ("update-secret-ok", 71): "",
    },
    ("channel", 20): {
        ("open", 10): "out_of_band:t",
        ("open-ok", 11): "channel_id:T",
        ("flow", 20): "active:b",
        ("flow-ok", 21): "active:b",
        ("close", 40): _CLOSE,
        ("close-ok", 41): "",
    },
    ("access", 30): {
        ("request", 10): "realm:t exclusive:b passive:b active:b write:b read:b",
        ("request-ok", 11): "ticket:s",
    },
    ("exchange", 40): {
        ("declare", 10): "ticket:s exchange:t type:t passive:b durable:b auto_delete:b internal:b nowait:b arguments:F",
        ("declare-ok", 11): "",
        ("delete", 20): "ticket:s exchange:t if_unused:b nowait:b",
        ("delete-ok", 21): "",
        ("bind", 30): _EXCHANGE_BINDING,
        ("bind-ok", 31): "",
        ("unbind", 40): _EXCHANGE_BINDING,
        ("unbind-ok", 51): "",
    },
    ("queue", 50): {
        ("declare", 10): "ticket:s queue:t passive:b durable:b exclusive:b auto_delete:b nowait:b arguments:F",
        ("declare-ok", 11): "queue:t message_count:l consumer_count:l",
        ("bind", 20): "ticket:s queue:t exchange:t routing_key:t nowait:b arguments:F",
        ("bind-ok", 21): "",
        ("purge", 30): "ticket:s queue:t nowait:b",
        ("purge-ok", 31): "message_count:l",
        ("delete", 40): "ticket:s queue:t if_unused:b if_empty:b nowait:b",
        ("delete-ok", 41): "message_count:l",
        ("unbind", 50): "ticket:s queue:t exchange:t routing_key:t arguments:F",
        ("unbind-ok", 51): "",
    },
    ("basic", 60): {
        ("qos", 10): "prefetch_size:l prefetch_count:s global_:b",
        ("qos-ok", 11): "",
        ("consume", 20): "ticket:s queue:t consumer_tag:t no_local:b no_ack:b exclusive:b nowait:b arguments:F",
        ("consume-ok", 21): "consumer_tag:t",
        ("cancel", 30): "consumer_tag:t nowait:b",
        ("cancel-ok", 31): "consumer_tag:t",
        ("publish", 40): "ticket:s exchange:t routing_key:t mandatory:b immediate:b",
        ("return", 50): "reply_code:s reply_text:t exchange:t routing_key:t",
        ("deliver", 60): "consumer_tag:t delivery_tag:q redelivered:b exchange:t routing_key:t",
        ("get", 70): "ticket:s queue:t no_ack:b",
        ("get-ok", 71): "delivery_tag:q redelivered:b exchange:t routing_key:t message_count:l",
        ("get-empty", 72): "cluster_id:t",
        ("ack", 80): "delivery_tag:q multiple:b",
        ("reject", 90): "delivery_tag:q requeue:b",
        ("recover-async", 100): "requeue:b",
        ("recover", 110): "requeue:b",
        ("recover-ok", 111): "",
        ("nack", 120): "delivery_tag:q multiple:b requeue:b",
    },
    ("confirm", 85): {("select", 10): "nowait:b", ("select-ok", 11): ""},
    ("tx", 90): {
        ("select", 10): "",
        ("select-ok", 11): "",
        ("commit", 20): "",
        ("commit-ok", 21): "",
        ("rollback", 30): "",
        ("rollback-ok", 31): "",
    },
}


class Spec(NamedTuple):
    name: str
    ids: tuple[int, int]
    fields: dict[str, str]


def _fields(text: str) -> dict[str, str]:
    return {field[:-2]: field[-1] for field in text.split()}


BY_NAME = {
    f"{class_name}.{name}": Spec(f"{class_name}.{name}", (class_id, method_id), _fields(fields))
    for (class_name, class_id), methods in _METHODS.items()
    for (name, method_id), fields in methods.items()
}
BY_IDS = {spec.ids: spec for spec in BY_NAME.values()}
WITH_CONTENT = {"basic.publish", "basic.return", "basic.deliver", "basic.get-ok"}
PROPERTIES = _fields(
    "content_type:t content_encoding:t headers:F delivery_mode:o priority:o correlation_id:t reply_to:t "
    "expiration:t message_id:t timestamp:q type:t user_id:t app_id:t cluster_id:t"
)
