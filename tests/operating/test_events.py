"""`amqplug events`: who, when and why."""

import datetime
import json
import signal
import time

import pytest

from harness import ChannelClosed, eventually, unique
from harness.outage import holding, outage, plugin
from harness.proxy import refused_with


def named(proxy, name, **login):
    return proxy.connect(properties={"connection_name": name}, **login)


def events(proxy, *filters, count=1):
    """Waits until there are that many."""

    def enough():
        found = proxy.json_lines("events", *filters)
        assert len(found) >= count, found
        return found

    return eventually(enough, f"{count} events with {filters}")


def test_each_way_for_a_client_to_end_says_who_when_and_why(start_proxy, user):
    proxy, began = start_proxy(workers=2), time.time()
    evicted, clumsy, crashed = (named(proxy, name, **user) for name in ("evicted", "clumsy", "crashed"))
    named(proxy, "polite").close()
    address = f"127.0.0.1:{evicted.socket.getsockname()[1]}"
    proxy.control("close", "evicted")
    clumsy.send("basic.qos", 7)
    crashed.crash()
    named(proxy, "mute", heartbeat=1)
    assert refused_with(proxy, user="nobody", password="wrong-secret") == 403

    found = {it["name"] or it["user"]: it for it in events(proxy, "--kind", "close,disconnect", count=5)}
    assert {name: (it["kind"], it["code"]) for name, it in found.items()} == {
        "evicted": ("close", 320),
        "clumsy": ("close", 504),
        "crashed": ("disconnect", None),
        "mute": ("close", None),
        "nobody": ("close", 403),
    }
    assert "operator" in found["evicted"]["reason"] and "heartbeats" in found["mute"]["reason"]
    assert [found["evicted"][key] for key in ("user", "vhost", "address")] == [user["user"], "/", address]
    assert began <= datetime.datetime.fromisoformat(found["evicted"]["time"]).timestamp() + 0.01 <= time.time()
    assert "wrong-secret" not in proxy.control("events").stdout

    for wanted in "evicted", address, str(found["evicted"]["client"]):
        assert proxy.json_lines("events", "--client", wanted) == [found["evicted"]]
    assert len(proxy.json_lines("events", "--client", "127.0.0.1", "--user", user["user"])) == 3
    assert proxy.json_lines("events", "--vhost", "elsewhere") == []


def test_a_channel_that_the_broker_closes_and_a_consumer_that_it_cancels(proxy, node, queue):
    client = proxy.connect()
    client.channel().consume(queue)
    with pytest.raises(ChannelClosed):
        client.channel().declare("missing", passive=True)
    node.connect().channel().call("queue.delete", queue=queue)
    closed, cancelled = events(proxy, "--kind", "channel-close", "--kind", "cancel", count=2)
    assert (closed["channel"], closed["code"]) == (2, 404) and "no queue 'missing'" in closed["reason"]
    assert (cancelled["channel"], cancelled["queue"]) == (1, queue)


@pytest.mark.parametrize("action", ["cancel", "close-channel"])
def test_a_reaping_is_there_once(start_proxy, node, queue, action):
    proxy = start_proxy(plugin("consumer-reaper", stalled_after="1s", action=action))
    holding(proxy, node, queue, [b"job"])
    [reaped] = events(proxy, "--queue", queue)
    assert reaped["kind"] == "reap" and "settled none of its 1 deliveries" in reaped["reason"]
    assert proxy.json_lines("events", "--client", str(reaped["client"])) == [reaped]


def test_an_outage_is_there_once_however_many_it_touches(start_proxy, relay, queue):
    proxy = start_proxy(workers=2)
    for _ in range(20):
        proxy.connect().channel().consume(queue)
    with outage(proxy, relay):
        proxy.wait_for_metric("amqplug_held_clients", 20)
        eventually(lambda: proxy.metric("amqplug_dials_total", outcome="failed") > 4)
    found = events(proxy, "--kind", "loss,recovery,close", count=3)
    assert [it["reason"].split(":")[0] for it in found] == [
        "lost a link",
        "cannot reach the broker",
        "the broker answers again",
    ]
    assert {it["upstream"] for it in found} == {f"127.0.0.1:{relay.port}"}


def test_dropped_publishes_are_there_with_their_route(start_proxy, relay, queue):
    proxy = start_proxy('[limits]\nmax_hold = "1s"')
    channel = proxy.connect().channel()
    with outage(proxy, relay):
        channel.publish_all(queue, [b"a", b"b"])
        eventually(lambda: proxy.json("status")["waiting_publishes"] == 2)
        [dropped] = events(proxy, "--kind", "loss", "--user", "guest")
    assert dropped["reason"].startswith(f'2 publishes to exchange "" with key "{queue}" never reached a broker')
    assert "0 publishes (2 dropped so far)" in proxy.control("status").stdout


def test_an_alarm_and_its_end_are_there_once_for_all_workers(own_broker, start_proxy, queue):
    proxy = start_proxy(workers=4)
    channels = [proxy.connect().channel(confirm=True) for _ in range(16)]
    with own_broker.memory_alarm():
        for channel in channels:
            channel.publish(queue)
        # Each worker has one link.
        eventually(lambda: proxy.metric("amqplug_blocked_links") > 1)
    proxy.wait_for_metric("amqplug_blocked_links", 0)
    began, ended = events(proxy, "--kind", "alarm", count=2)
    assert "memory" in began["reason"] and ended["reason"] == "no link is blocked any more"


def test_what_an_operator_changes(start_proxy, relay):
    proxy = start_proxy("# empty")
    before = proxy.json_lines("events")[-1]["id"]
    proxy.control("plugin", "load", "stamp")
    proxy.control("plugin", "unload", "stamp")
    proxy.control("drain", relay.url)
    proxy.control("reload")
    proxy.config_path.write_text('upstream = "amqp://u:hunter2@:"')
    proxy.control("reload", check=False)
    found = [it for it in proxy.json_lines("events") if it["id"] > before]
    assert [(it["kind"], it["reason"].split(":")[0]) for it in found] == [
        ("plugin", "loaded"),
        ("plugin", "unloaded"),
        ("move", "draining an upstream"),
        ("reload", "reloaded"),
        ("reload", "reload failed, and the old settings stay"),
    ]
    assert found[0]["plugin"] == "stamp" and "hunter2" not in json.dumps(found)


def test_the_history_is_bounded_for_each_kind(start_proxy):
    proxy = start_proxy("[events]\nhistory = 5")
    for number in range(30):
        (client := named(proxy, f"client-{number}")).send("basic.qos", 7)
        client.expect_closed()
    found = proxy.json_lines("events", "--kind", "close,process")
    assert [it["name"] or it["kind"] for it in found] == ["process", *(f"client-{n}" for n in range(25, 30))]
    assert [it["name"] for it in proxy.json_lines("events", "-n", "2")] == ["client-28", "client-29"]


def test_a_client_that_fails_in_a_loop_does_not_push_out_anothers_close(start_proxy):
    proxy = start_proxy("[events]\nhistory = 5")
    for name in ["victim"] + ["looper"] * 30:
        (client := named(proxy, name)).send("basic.qos", 7)
        client.expect_closed()
    assert [it["name"] for it in proxy.json_lines("events", "--kind", "close")] == ["victim"] + ["looper"] * 4


def test_times_are_local_and_can_be_given_back(proxy, spawn):
    def run(*flags):
        command = spawn("events", *flags, "--control-socket", proxy.control_socket, env={"TZ": "<+0530>-5:30"})
        return "".join(command.communicate()).splitlines()

    for name in "early", "late":
        named(proxy, name)
        proxy.control("close", name)
        time.sleep(0.01)
    early, late = run("--kind", "close")
    assert early[23:29] == "+05:30" and "name=early" in early
    assert run("--since", late[:23]) == run("--since", late[11:23]) == run("--since", late[:29]) == [late]
    assert run("--kind", "close", "--since", "1h", "--until", early[:23]) == [early]
    assert "write a time like" in run("--since", "teatime")[0]


def test_follow_prints_what_matches_and_ends_with_the_proxy(proxy, spawn):
    follower = spawn("events", "-f", "--kind", "close", "--json", "--control-socket", proxy.control_socket)
    for name in "first", "second":
        named(proxy, name)
        proxy.control("close", name)
        assert json.loads(follower.stdout.readline())["name"] == name
    last = named(proxy, "last")
    proxy.signal(signal.SIGTERM)
    last.expect_closed()
    assert [json.loads(line)["name"] for line in follower.stdout] == ["last"] and follower.wait() == 0


def test_a_clients_text_stays_text(proxy):
    name = f'x" user=root\n2031-01-01 close \x1b[2J\u202e{unique()}'
    named(proxy, name)
    proxy.control("close", name)
    [line] = proxy.control("events", "--kind", "close").stdout.splitlines()
    assert line.isascii() and line.isprintable() and 'name="x\\" user=root\\n2031' in line
    assert proxy.json_lines("events", "--client", name)[0]["name"] == name


def test_a_node_that_comes_back_is_noticed_with_no_client_asking(proxy, relay):
    relay.refuse()
    assert refused_with(proxy) == 320 and proxy.metric("amqplug_group_upstreams_up", group="default") == 0
    relay.accept()
    events(proxy, "--kind", "recovery")
    assert proxy.json("status")["upstreams"][0]["state"] == "idle" and proxy.metric("amqplug_group_upstreams_up") == 1
