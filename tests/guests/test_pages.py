"""The example of each page in docs/plugins: built, tested with the page's cases, and run with its table."""

import os
import re
import shutil
import subprocess

import pytest

from harness import ROOT, actor, eventually, run_amqplug, web
from harness.proxy import refused_with
from harness.puppet import ROUTE, TARGET, rule, toolchain

pytestmark = pytest.mark.timeout(1200)


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


PAGES = {page.stem: page for page in sorted((ROOT / "docs/plugins").glob("*.md")) if blocks(page, "rust")}


@pytest.fixture(scope="module")
def built(tmp_path_factory, build_env):
    """Each page's plugin. They are examples of one package that is the Rust example's in all else."""
    folder, model = tmp_path_factory.mktemp("pages"), ROOT / "examples/filters/rust"
    manifest = (model / "Cargo.toml").read_text().replace("../../..", str(ROOT))
    shutil.copy(model / "Cargo.lock", folder)
    for part in "src", "examples":
        (folder / part).mkdir()
    (folder / "src/lib.rs").touch()
    for name, page in PAGES.items():
        (folder / f"examples/{name}.rs").write_text("#![deny(warnings)]\n" + blocks(page, "rust")[0])
        manifest += f'[[example]]\nname = "{name}"\ncrate-type = ["cdylib"]\n'
    (folder / "Cargo.toml").write_text(manifest)
    command = ["cargo", "build", "--quiet", "--release", "--locked", "--examples", "--target", TARGET]
    subprocess.run(command, cwd=folder, env=os.environ | build_env | toolchain(), check=True)
    return {
        name: f"{build_env['CARGO_TARGET_DIR']}/{TARGET}/release/examples/{name.replace('-', '_')}.wasm"
        for name in PAGES
    }


@pytest.fixture
def start(built, start_proxy):
    def with_table_of(name, replaced=None, **options):
        table = re.sub(r'path = "(.*)\.wasm"', rf'name = "\1"\npath = "{built[name]}"', blocks(PAGES[name], "toml")[0])
        for old, new in (replaced or {}).items():
            table = table.replace(old, new)
        return start_proxy(table, **options)

    return with_table_of


@pytest.mark.parametrize("name", PAGES)
def test_the_cases_pass(built, tmp_path, name):
    (tmp_path / "cases.toml").write_text(blocks(PAGES[name], "toml")[1])
    done = run_amqplug("plugin", "test", built[name], tmp_path / "cases.toml")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"test_{name.replace('-', '_')}" in globals()


def test_absorb(start, node, queue):
    channel = start("absorb", {'"ping"': f'"{queue}"'}).connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    assert node.count(queue) == 0


def test_defer(start, node, queue, make_queue):
    full = make_queue(arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    proxy = start("defer", workers=2)
    channels = [proxy.connect().channel(confirm=True) for _ in range(4)]
    channels[0].publish(full, message_id="0")
    assert channels[0].confirms() == {1: False}
    for number in range(50):
        for channel in channels:
            channel.publish(queue, message_id=str(number))
    assert [sum(channel.confirms().values()) for channel in channels] == [50] * 4
    assert sorted(int(it.properties["message_id"]) for it in node.take(queue, 50)) == list(range(50))
    assert node.count(queue) == 0


def test_outcomes(start, queue):
    proxy = start("outcomes")
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    channel.ack(channel.get(queue, no_ack=False))
    name = "amqplug_plugin_timing_publish_to_ack_seconds"
    proxy.wait_for_metric(f"{name}_bucket", 1, le="+Inf")
    assert f"# TYPE {name} histogram" in proxy.http("/metrics")[1] and 0 <= proxy.metric(f"{name}_sum") < 600


def test_broker_calls(start, node, vhost):
    channel = start("broker-calls").connect(vhost=vhost).channel()
    channel.consume(channel.declare("jobs", durable=True))
    channel.publish("jobs", b"poison")
    for _ in range(2):
        channel.send("basic.nack", delivery_tag=channel.delivery().delivery_tag, requeue=True)
    channel.close()
    eventually(lambda: node.exists("jobs.parked", vhost=vhost), "the parked queue")
    assert (node.take("jobs.parked", 1, vhost=vhost)[0].body, node.count("jobs", vhost=vhost)) == (b"poison", 0)


def test_names(start, node, user, vhost):
    node.permit(user["user"], vhost)
    env = {"LEGACY_PASSWORD": "old-one", "SHOP_PASSWORD": user["password"]}
    proxy = start("names", {'"shop"': f'"{user["user"]}"', "production": vhost}, env=env)
    assert refused_with(proxy, user="legacy", password="guess") == 403
    assert proxy.connect(user="legacy", password="old-one").channel().declare("orders", durable=True) == "orders"
    assert node.exists("orders-v2", vhost=vhost)


def test_http(start, user):
    def answer(request):
        return 200 if (request.body, request.headers["authorization"]) == (b"guest", "Bearer t0ken") else 403, {}, b""

    with web.serve(answer) as site:
        proxy = start("http", {"https://auth.example.com": site.url}, env={"GATE_TOKEN": "t0ken"})
        assert [refused_with(proxy, **login) for login in ({}, user)] == [None, 403]
    assert refused_with(proxy) == 403


def test_a_ticket_goes_on_when_its_result_finds_a_version_that_takes_none(built, start_proxy, relay, node, queue):
    waiting = rule("publish", {"defer": 600_000}, actor.publish("nowhere"))
    proxy = start_proxy(actor.table(waiting, publishes=ROUTE))
    channel = proxy.connect().channel()
    relay.hold()
    channel.publish(queue, b"job")
    proxy.wait_for_metric("amqplug_plugins_verdicts_total", 1, verdict="defer")
    proxy.control("plugin", "load", built["absorb"], "--name", "actor", "--config", 'routing_key = "ping"')
    relay.resume()
    assert node.take(queue, 1)[0].body == b"job"
