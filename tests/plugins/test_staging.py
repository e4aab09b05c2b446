"""Scopes, plugins that were loaded by hand, stores in a swap and an upgrade, secrets and backtraces."""

import json
import signal

import pytest

from harness import MIB, eventually, run_amqplug
from harness.puppet import ROUTE, TRACE, WHOLE, chain, change, guest, load, rule, script, seen, table, traced

DEFAULTS = ["close-dedup", "reconnect", "consumer-reaper"]


def stamping(version):
    return script(rule("publish", verdict=change({f"v{version}": True})), publishes=ROUTE)


@pytest.fixture
def stamps(node, queue):
    """The versions that a new client's message passes."""

    def of(proxy, **login):
        with proxy.connect(**login) as client:
            client.channel(confirm=True).publish_confirmed(queue)
        return sorted(node.take(queue, 1)[0].properties.get("headers", {}))

    return of


def test_what_is_out_of_scope_never_enters_the_plugin(start_proxy, user, vhost, queue):
    settings = script(rule("tick", {"list_clients": 1}), clients=True, publishes=ROUTE, closes=True, tick_every=50)
    proxy = start_proxy(TRACE + table(settings, users=[user["user"][:-2] + "*"], vhosts="/"))
    for login in {}, {"vhost": vhost}, user:
        proxy.connect(**login).channel(confirm=True).publish_confirmed(queue)
    (login,) = seen(proxy, "login")
    assert login["user"] == user["user"] and len(traced(proxy, "publish")) == 1
    eventually(lambda: traced(proxy, "list_clients")[-1:] == [[[login["id"]]]], "a tick to see only that client")


def test_two_versions_share_the_clients(start_proxy, stamps):
    proxy = start_proxy(table(stamping(1)))
    load(proxy, stamping(2), "--name", "next", "--percent", "25", "--instead-of", "puppet")
    found = [stamps(proxy) for _ in range(40)]
    assert 5 <= found.count(["v2"]) <= 15 and found.count(["v1"]) + found.count(["v2"]) == 40
    assert "next is for 25% of clients\nnext runs instead of puppet" in proxy.control("plugin", "list").stdout
    assert "would not be in the chain" in proxy.control("plugin", "unload", "puppet", check=False).stderr
    proxy.control("plugin", "unload", "next")
    assert all(stamps(proxy) == ["v1"] for _ in range(10))


def test_a_canary_is_only_for_clients_of_its_original(start_proxy, stamps, user):
    proxy = start_proxy(table(stamping(1), users=user["user"]))
    load(proxy, stamping(2), "--name", "next", "--instead-of", "puppet")
    assert (stamps(proxy, **user), stamps(proxy)) == (["v2"], [])


def test_a_reload_keeps_what_was_loaded_by_hand(start_proxy, stamps):
    proxy = start_proxy(table(stamping(1)) + table(script(), "idle"))
    load(proxy, stamping(2))
    load(proxy, stamping(3), "--name", "extra", "--before", "puppet")
    proxy.control("plugin", "unload", "idle")
    assert proxy.control("plugin", "list").stdout.splitlines()[-3:] == [
        "extra was loaded by hand and is not in the configuration",
        "puppet was loaded by hand and differs from the configuration",
        "idle is in the configuration but was unloaded; a reload brings it back",
    ]
    assert proxy.json("reload")["kept_plugins"] == ["extra", "puppet"]
    assert (list(chain(proxy)), stamps(proxy)) == (["extra", "puppet", "idle", *DEFAULTS], ["v2", "v3"])

    # Once the file has caught up, it decides again.
    for version in 2, 4:
        proxy.config_path.write_text(table(stamping(version)))
        assert proxy.json("reload")["kept_plugins"] == ["extra"]
    assert stamps(proxy) == ["v3", "v4"]
    proxy.control("reload", "--reset-plugins")
    assert stamps(proxy) == ["v4"]


def test_a_setting_has_every_reload_reset_the_plugins(start_proxy):
    proxy = start_proxy("[control]\nreload_resets_plugins = true\n")
    load(proxy, script())
    proxy.control("reload")
    assert list(chain(proxy)) == DEFAULTS


def test_a_refused_swap_or_reload_leaves_the_store_as_it_was(start_proxy, queue):
    reading = rule("publish", {"get": "key"})
    writing = [{"set": ["key", "new", 0]}, {"set": ["other", "new", 0]}]
    proxy = start_proxy(TRACE + table(script(rule("configure", {"set": ["key", "old", 0]}), reading, publishes=ROUTE)))
    size = chain(proxy)["puppet"]["store_bytes"]
    assert load(proxy, script(rule("configure", *writing, verdict="no")), check=False).returncode != 0
    proxy.config_path.write_text(TRACE + table(script(rule("configure", *writing))) + table({"typo": 1}, "broken"))
    assert proxy.control("reload", check=False).returncode != 0
    proxy.connect().channel().publish(queue)
    assert (seen(proxy, "get"), chain(proxy)["puppet"]["store_bytes"]) == (["old"], size)


@pytest.fixture
def upgrade(start_proxy, tmp_path_factory):
    """Starts a proxy, and gives it with what starts its successor."""

    def start(config):
        socket = tmp_path_factory.mktemp("c") / "s"
        flags = ["--control-socket", socket, "--reuse-port", "--term-client-close-timeout", "60"]

        def spawn(**options):
            proxy = start_proxy(config, flags=flags, **options)
            proxy.control_socket = socket
            return proxy

        old = spawn()
        return old, lambda: spawn(port=old.port, http_port=old.http_port, wait=False)

    return start


def test_stores_and_hand_loaded_plugins_pass_to_the_next_process(upgrade, node, queue):
    writing = [rule("publish", {"set": [key, "kept", 0]}, when=key) for key in ("early", "late")]
    old, start_new = upgrade(
        TRACE + table(script(*writing, rule("tick", {"get": "late"}), publishes=ROUTE, tick_every=100))
    )
    load(old, script(rule("publish", {"number": "n"}, when=queue), publishes=ROUTE), "--name", "counter")
    staying = old.connect().channel(confirm=True)
    for key in queue, queue, "early":
        staying.publish_confirmed(key)
    before = chain(old)

    new = start_new()
    new.wait_for_log("listening")
    assert [(it["store_bytes"], it["by_hand"]) for it in chain(new).values()][:2] == [
        (before["puppet"]["store_bytes"], False),
        (before["counter"]["store_bytes"], True),
    ]
    old.signal(signal.SIGTERM)
    old.wait_for_log("shutting down")
    staying.publish_confirmed("late")
    staying.client.close()
    assert old.wait() == 0
    eventually(lambda: traced(new, "get")[-1:] == ["kept"], "the last write to arrive")
    new.connect().channel(confirm=True).publish_confirmed(queue)
    assert [it.properties["headers"]["n"] for it in node.take(queue, 3)] == [1, 2, 3]


def test_an_upgrade_does_not_start_without_a_hand_loaded_plugin(upgrade, tmp_path, stamps):
    old, start_new = upgrade("")
    (tmp_path / "mine.wasm").write_bytes(guest().read_bytes())
    old.control("plugin", "load", tmp_path / "mine.wasm", "--config", json.dumps(stamping(1)))
    (tmp_path / "mine.wasm").unlink()
    new = start_new()
    assert new.wait() != 0 and "cannot take over the plugin mine" in new.log
    assert stamps(old) == ["v1"]


def test_a_secret_reaches_the_plugin_and_no_output(start_proxy, node, queue, tmp_path):
    (tmp_path / "key").write_text("first-s3cret\r\n")
    leaks = rule("publish", verdict=change({"key": ""}))
    del leaks["verdict"]["Change"]["set_headers"][0]["value"]["Text"]
    secrets = {
        "rules": {
            "0": {"verdict": {"Change": {"set_headers": {"0": {"value": {"Text": {"file": str(tmp_path / "key")}}}}}}}
        }
    }
    proxy = start_proxy(TRACE + table(script(leaks, publishes=WHOLE, deliveries=WHOLE), secrets=secrets))
    channel = proxy.connect().channel(confirm=True)
    found = []
    for _ in range(2):
        channel.publish_confirmed(queue)
        found.append(channel.get(queue).properties["headers"]["key"])
        (tmp_path / "key").write_text("second-s3cret")
        proxy.control("reload")
    assert found == ["first-s3cret", "second-s3cret"]
    assert [it["message"]["metadata"]["headers"][0]["value"] for it in seen(proxy, "delivery", 2)] == [
        {"Text": "***"}
    ] * 2

    flags = ["--config", "rules = []", "--secrets", f"subscribe.file = '{tmp_path}/key'"]
    refusal = proxy.control("plugin", "load", guest(), *flags, check=False).stderr
    assert "***" in refusal
    assert "s3cret" not in refusal + proxy.log + proxy.control("plugin", "list", "--json").stdout


def test_a_trap_shows_where_it_was(start_proxy, queue, tmp_path):
    settings = script(rule("publish", "panic"), publishes=ROUTE)
    proxy = start_proxy(table(settings))
    proxy.connect().channel().publish(queue)
    proxy.wait_for_log(r"backtrace=.*puppet::steps::Step::run.* <- .*on-publish")
    assert "  at puppet::steps::Step::run" in proxy.control("plugin", "list").stdout
    (tmp_path / "cases.toml").write_text('[[case]]\npublish = {}\nexpect = "forward"')
    done = run_amqplug("plugin", "test", guest(), tmp_path / "cases.toml", "--config", json.dumps(settings))
    assert "at puppet::steps::Step::run" in done.stdout


@pytest.mark.parametrize(("size", "is_acked"), [(100, False), (MIB, True)])
def test_the_deadline_grows_with_the_message(start_proxy, queue, size, is_acked):
    settings = script(rule("publish", {"spin": 1000}), publishes=WHOLE)
    proxy = start_proxy(table(settings, deadline="20ms", deadline_per_mib="4s"))
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue, bytes(size))
    assert channel.confirms() == {1: is_acked}


def test_a_rollback_over_a_changed_secret_outlasts_a_reload(start_proxy, tmp_path):
    key = tmp_path / "key"
    key.write_text("the good one")
    settings = script({"on": "publish", "steps": []}, publishes=ROUTE)
    proxy = start_proxy(table(settings, secrets={"rules": {"0": {"when": {"file": str(key)}}}}))
    key.write_text("the bad one")
    proxy.control("reload")
    proxy.control("plugin", "rollback", "puppet")
    assert proxy.json("reload")["kept_plugins"] == ["puppet"]


@pytest.mark.parametrize("secrets", ["hunter2", {"key": "hunter2"}, ["hunter2"]])
def test_a_secret_that_is_written_in_place_of_its_name_is_not_quoted(tmp_path, secrets):
    (tmp_path / "amqplug.toml").write_text(table(script(), secrets=secrets))
    done = run_amqplug("check", "-c", tmp_path / "amqplug.toml")
    assert "is named by" in done.stderr and "hunter2" not in done.stdout + done.stderr
