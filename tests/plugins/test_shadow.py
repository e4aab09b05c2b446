"""Shadow mode: counted and logged, and never applied."""

import pytest

from harness import ChannelClosed
from harness.outage import is_undisturbed, receives
from harness.puppet import ROUTE, WHOLE, change, guest, methods, reject, reply, rule, script, table


def test_verdicts_and_actions_wait_until_the_mode_is_enforce(start_proxy, node, queue):
    settings = script(
        rule("login", verdict={"Refuse": reply()}),
        rule("method", {"close_client": reply(320)}, when="BasicConsume", verdict={"Refuse": reply()}),
        rule("publish", verdict=reject(406, "too shady")),
        rule("delivery", verdict=change(body=[])),
        clients=True,
        methods=methods((60, 20)),
        publishes=ROUTE,
        deliveries=ROUTE,
    )
    proxy = start_proxy(table(settings, mode="shadow"))
    channel = proxy.connect().channel()
    channel.consume(queue)
    channel.publish(queue, b"as sent")
    assert channel.delivery().body == b"as sent"
    assert is_undisturbed(channel)

    counted = {
        verdict: proxy.metric("amqplug_plugins_verdicts_total", plugin="puppet", mode="shadow", verdict=verdict)
        for verdict in ["refuse", "reject", "change"]
    }
    assert counted == {"refuse": 2, "reject": 1, "change": 1}
    assert proxy.metric("amqplug_plugins_actions_total", mode="shadow", action="close_client") == 1
    proxy.wait_for_log(f"shadow mode, not applied: publish .*{queue}.*reject with 406 too shady.* plugin=puppet")
    proxy.wait_for_log("shadow mode, not applied: .*close_client")

    proxy.control("plugin", "load", guest(), "--mode", "enforce")
    channel.publish(queue)
    with pytest.raises(ChannelClosed, match="406 too shady"):
        channel.delivery()


def test_a_fault_in_shadow_mode_refuses_nothing(start_proxy, node, queue):
    rules = [rule(event, "panic") for event in ["login", "publish", "delivery"]]
    proxy = start_proxy(table(script(*rules, clients=True, publishes=WHOLE, deliveries=WHOLE), mode="shadow"))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed("nowhere")
    channel.consume(queue)
    receives(channel, node, queue)
    assert proxy.metric("amqplug_plugins_faults_total", plugin="puppet") == 3
