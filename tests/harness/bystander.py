"""A publisher on a shared link, who must not notice what others do."""

from typing import Any

from .proxy import Proxy
from .relay import Relay


class Bystander:
    def __init__(self, proxy: Proxy, relay: Relay, queue: str, **login: Any) -> None:
        self.queue = queue
        self.client = proxy.connect(**login)
        self.channel = self.client.channel(confirm=True)
        self.channel.publish_confirmed(queue, b"bystander", mandatory=True)
        self._relay = relay
        self.watch_current_link()

    def watch_current_link(self) -> None:
        self.link = self._relay.link_of("basic.publish", routing_key=self.queue)

    def check(self) -> None:
        """It can still publish, and its link never ended: a quick redial would hide that from the client."""
        self.channel.publish_confirmed(self.queue, b"bystander", mandatory=True)
        assert not self.link.received("connection.close"), "the broker closed the bystander's link"
        assert self.link.open, "the bystander's link was dropped"
        unexpected = [method for inbox in self.client.inbox.values() for method in inbox]
        assert not unexpected, f"the bystander was sent {unexpected}"
