# mypy: disable-error-code="import-not-found"
"""Gives each user queues and exchanges of its own in one vhost: to the broker, acme's `jobs` is `acme.jobs`."""

import json
import re

from componentize_py_types import Err
from wit_world.exports import clients, lifecycle
from wit_world.imports import names, types

# Without a dot, no tenant's prefix can start another's. `amq` is the broker's own.
TENANT = re.compile(r"(?!amq$)[A-Za-z0-9_-]{1,64}")

unmapped_users: list[str] = []


class Lifecycle:
    def configure(self, config: str) -> lifecycle.Subscriptions:
        for key, value in json.loads(config).items():
            if key != "except_users":
                raise Err(f"unknown setting `{key}`")
            if not isinstance(value, list) or not all(isinstance(user, str) for user in value):
                raise Err(f"{key}: expected a list of users")
            unmapped_users.extend(value)
        return lifecycle.Subscriptions(
            clients=True,
            publishes=None,
            deliveries=None,
            methods=[],
            closes=False,
            cancels=False,
            links=False,
            tick_every=None,
        )

    def tick(self) -> None:
        pass


class Clients:
    def login(self, client: types.Client) -> clients.LoginVerdict:
        if client.user in unmapped_users:
            return clients.LoginVerdict_Allow()
        if not TENANT.fullmatch(client.user):
            why = "ACCESS_REFUSED - a tenant's name has up to 64 letters, digits, - and _"
            return clients.LoginVerdict_Refuse(types.Reply(403, why))
        # Routing keys too: a message that is dead-lettered keeps its key, which may be a queue's name.
        rules = [names.Rule(kind, "*", f"{client.user}.*") for kind in names.Kind]
        # The broker's own exchanges would be common ground.
        rules.append(names.Rule(names.Kind.EXCHANGE, "amq.*", f"{client.user}.amq.*"))
        names.map_names(rules)
        return clients.LoginVerdict_Allow()

    def gone(self, client: int) -> None:
        pass
