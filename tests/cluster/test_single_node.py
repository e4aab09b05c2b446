"""The same load through the restart of a lone node. Run with -s to see the pauses."""

from cluster.load import Load
from harness.outage import PATIENT


def test_no_client_notices_a_restart_or_a_kill(own_broker, start_proxy, queue):
    proxy = start_proxy(PATIENT, upstream=own_broker.url)
    load = Load(proxy, queue, pairs=3)

    def kill():
        own_broker.kill()
        own_broker.start()

    for name, failure in (("restart", own_broker.restart), ("kill -9", kill)):
        print(f"single node, {name}: {load.pause([own_broker], failure)}")
    load.finish()
    assert proxy.metric("amqplug_plugin_reconnect_clients_restored_total") >= 12
