"""RabbitMQ 4.2 closes the connection over an error text that is too long and not ASCII."""

import pytest

from harness import Closed, unique
from harness.broker import erlang_binary
from harness.bystander import Bystander
from harness.outage import round_trip

pytestmark = pytest.mark.only_on("4.2")

KEY = "заказы." * 14


def test_a_mismatched_redeclare(proxy, node, bystander):
    queue = unique("commandes.expédiées.notifications.clients.europe.nouvelle-tentative")
    direct, channel = node.connect().channel(), proxy.connect().channel()
    direct.declare(queue, arguments={"x-dead-letter-exchange": "orders.dead-letter.exchange.v1"})
    changed = {"x-dead-letter-exchange": "orders.dead-letter.exchange.v2"}
    channel.declare(unique("same shape"), arguments=changed)
    with pytest.raises(Closed):
        proxy.connect().channel().declare(queue, arguments=changed)
    bystander.check()
    direct.call("queue.delete", queue=queue)


@pytest.mark.parametrize("where", ["publish", "CC", "binding"])
def test_a_routing_key_that_topic_permissions_deny(proxy, node, queue, user, make_bystander, where):
    arguments = ", ".join(map(erlang_binary, [user["user"], "/", "amq.topic", "^ok", "^ok", "tests"]))
    node.eval(f"rabbit_auth_backend_internal:set_topic_permissions({arguments})")
    bystander, channel = make_bystander(proxy, **user), proxy.connect(**user).channel()
    with pytest.raises(Closed):
        if where == "binding":
            channel.call("queue.bind", queue=queue, exchange="amq.topic", routing_key=KEY)
        elif where == "CC":
            channel.publish("ok", exchange="amq.topic", headers={"CC": [KEY]})
        else:
            channel.publish(KEY, exchange="amq.topic")
        round_trip(channel)
    bystander.check()


def test_a_missing_name_in_a_vhost_that_is_not_ascii(proxy, relay, node):
    node.add_vhost(vhost := unique("производство-заказы-европа"))
    queue = node.connect(vhost=vhost).channel().declare("jobs", durable=True)
    bystander = Bystander(proxy, relay, queue, vhost=vhost)
    with pytest.raises(Closed):
        proxy.connect(vhost=vhost).channel().declare("a" * 190, passive=True)
    bystander.check()
    node.delete_vhost(vhost)
