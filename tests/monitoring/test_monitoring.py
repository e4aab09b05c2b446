"""The files in examples/monitoring, with a real Prometheus that scrapes a proxy through traffic and faults."""

import contextlib
import http.client
import json
import math
import re
import shlex
import signal
import subprocess
import tempfile
import time
import urllib.parse
from pathlib import Path

import pytest

from harness import PATIENCE, ROOT, Client, Proxy, Relay, eventually, free_port, unique
from harness.manual import Page
from harness.outage import begin_outage, plugin
from harness.puppet import FIXTURE, ROUTE, rule, script, table

FOLDER = ROOT / "examples/monitoring"


def read_yaml(text):
    """Ruby is there for Bunny, and reads YAML with no further package."""
    program = "puts JSON.generate(YAML.load(STDIN.read))"
    return json.loads(subprocess.check_output(["ruby", "-ryaml", "-rjson", "-e", program], input=text, text=True))


ALERTS = {
    it["alert"]: it for group in read_yaml((FOLDER / "alerts.yml").read_text())["groups"] for it in group["rules"]
}
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


class Prometheus:
    """The example's configuration, with another target and shorter intervals."""

    def __init__(self, folder, target):
        self.port, self.began = free_port(), time.time()
        config = (FOLDER / "prometheus.yml").read_text().replace("localhost:15673", target)
        config = config.replace("scrape_interval: 15s", "scrape_interval: 500ms").replace("15s", "1s")
        (folder / "prometheus.yml").write_text(config.replace("alerts.yml", str(FOLDER / "alerts.yml")))
        with (folder / "prometheus.log").open("w") as log:
            command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
            self.process = subprocess.Popen(
                [*command, f"--web.listen-address=127.0.0.1:{self.port}"], cwd=folder, stderr=log
            )

    def close(self):
        self.process.kill()
        self.process.wait()

    def ask(self, path, **parameters):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as server:
            try:
                server.request("GET", f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
            except ConnectionRefusedError as error:
                raise AssertionError("Prometheus does not listen") from error
            response = server.getresponse()
            body = response.read()
        assert response.status == 200, body
        return json.loads(body)["data"]

    def ever(self, query):
        """The labels of each series for which the query has given a number, at any time so far."""
        found = self.ask("query_range", query=query, start=self.began, end=time.time(), step=0.25)["result"]
        return [series["metric"] for series in found if any(math.isfinite(float(it)) for _, it in series["values"])]

    def sees(self, query):
        eventually(lambda: self.ever(query), f"Prometheus to see {query}")

    def scrapes_again(self):
        """A rate needs samples from both sides of a change."""
        self.sees(f"timestamp(amqplug_clients) > {time.time()}")


def settings(more=""):
    faulty = script(rule("publish", "panic", when="poison"), publishes=ROUTE)
    return f"""
        metrics = {{ traffic = true, max_series = 2 }}
        shutdown.client_close_timeout = "10m"
        {more}
        {plugin("reconnect", give_up_after="10m")}
        {table(faulty, path=FIXTURE, on_error="skip")}
    """


def traffic(proxy, vhost):
    """Confirms, nacks, returns, acks, rejects, redeliveries, a fault, a close, and more exchanges than are counted."""
    with proxy.connect(vhost=vhost) as client:
        channel = client.channel(confirm=True)
        channel.declare("jobs", durable=True)
        channel.declare("full", durable=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
        channel.consume("jobs", prefetch=1)
        for _ in range(100):
            channel.publish("jobs", b"job")
            channel.publish("full", b"job")
            channel.publish("nowhere", b"job", mandatory=True)
        for exchange in "amq.direct", "amq.topic":
            channel.publish("poison" if exchange == "amq.topic" else "news", exchange=exchange)
        assert False in channel.confirms().values()
        for _ in range(200):
            delivery = channel.delivery()
            if delivery.redelivered:
                channel.ack(delivery)
            else:
                channel.send("basic.reject", delivery_tag=delivery.delivery_tag, requeue=True)
    mistaken = proxy.connect(vhost=vhost)
    mistaken.send("basic.qos", 9)
    mistaken.expect_closed()


def faults(proxy, prometheus, node, relays, vhost):
    with node.memory_alarm():
        proxy.connect(vhost=vhost).channel().publish("jobs", b"blocked")
        prometheus.sees("amqplug_blocked_links > 0")
    proxy.wait_for_metric("amqplug_blocked_links", 0)

    channel = proxy.connect(vhost=vhost).channel()
    channel.consume("jobs", prefetch=1, consumer_tag="mover")
    channel.delivery()
    proxy.config_path.write_text("nonsense")
    assert proxy.control("reload", check=False).returncode

    # The consumer's broker fails, and then the one that it has moved to.
    first, second = sorted(relays, key=lambda it: not it.sent("basic.consume", consumer_tag="mover"))
    first.refuse()
    first.cut()
    prometheus.sees('amqplug_recoveries_total{outcome="restored"} > 0')
    prometheus.sees("sum(amqplug_upstream_down) == 1")
    begin_outage(proxy, second)
    prometheus.sees("amqplug_held_clients > 0 and on () sum(amqplug_upstream_down) == 2")
    second.resume()
    proxy.wait_for_metric("amqplug_held_clients", 0)

    proxy.config_path.write_text(settings('limits.max_hold = "1s"'))
    proxy.control("reload")

    def drops_a_publish():
        second.resume()
        publisher = proxy.connect(vhost=vhost).channel()
        publisher.declare("jobs", passive=True)
        second.refuse()
        second.cut()
        proxy.wait_for_metric("amqplug_links", 0)
        # On a busy machine the second may be over before the publish arrives.
        with contextlib.suppress(OSError):
            publisher.publish("jobs", b"lost")
        publisher.client.expect_closed()
        return eventually(lambda: proxy.metric("amqplug_dropped_publishes_total"), timeout=5)

    eventually(drops_a_publish, "a publish to be dropped")
    prometheus.sees("amqplug_dropped_publishes_total > 0")
    for relay in relays:
        relay.resume()


@pytest.fixture(scope="module")
def watched(reserved_broker):
    """Prometheus, once it has seen it all; the proxy, which is still running; and the vhost of the traffic."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="amqplug-")))
        ports = {"port": free_port(), "http_port": free_port()}
        prometheus = Prometheus(folder, f"127.0.0.1:{ports['http_port']}")
        cleanup.callback(prometheus.close)
        node, vhost = reserved_broker, unique("vhost")
        node.repair()
        node.add_vhost(vhost)
        cleanup.callback(node.delete_vhost, vhost)
        relays = [cleanup.enter_context(contextlib.closing(Relay(node.port))) for _ in range(2)]
        cleanup.callback(lambda: [client.crash() for client in list(Client.instances)])

        def start(*flags):
            started = Proxy(folder, relays[0].url, settings(), flags=[*flags, relays[1].url], **ports)
            cleanup.callback(started.finish)
            eventually(lambda: started.json("status")["pid"] == started.pid, "the proxy to take over")
            return started

        prometheus.sees("up == 0")
        old = start()
        old.connect(vhost=vhost).channel()
        proxy = start("--reuse-port")
        old.signal(signal.SIGTERM)
        old.wait_for_log("shutting down")
        prometheus.sees("amqplug_old_processes > 0")
        prometheus.scrapes_again()
        old.kill()

        for _ in range(2):
            traffic(proxy, vhost)
            prometheus.scrapes_again()
        faults(proxy, prometheus, node, relays, vhost)
        prometheus.scrapes_again()
        yield prometheus, proxy, vhost


@pytest.mark.parametrize("arguments", ["check config --lint-fatal prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_passes(arguments):
    done = subprocess.run(["promtool", *arguments.split()], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_has_a_case_in_which_it_fires_and_one_in_which_it_does_not():
    cases = read_yaml((FOLDER / "alerts.test.yml").read_text())["tests"]
    found = {(check["alertname"], bool(check["exp_alerts"])) for case in cases for check in case["alert_rule_test"]}
    assert found == {(name, fires) for name in ALERTS for fires in (True, False)}


def test_the_manual_has_every_alert_and_the_example():
    page = Page("docs/monitoring.md")
    listed = re.findall(r"^\| `(Amqplug\w+)` \| (\w+) \|", page.text, re.MULTILINE)
    assert dict(listed) == {name: alert["labels"]["severity"] for name, alert in ALERTS.items()}
    assert read_yaml(page.block("yaml")).items() <= read_yaml((FOLDER / "prometheus.yml").read_text()).items()


def test_prometheus_evaluates_every_alert(watched):
    prometheus, _, _ = watched

    def healthy():
        rules = [it for group in prometheus.ask("rules")["groups"] for it in group["rules"]]
        assert {it["name"]: it["health"] for it in rules} == dict.fromkeys(ALERTS, "ok")
        return True

    eventually(healthy)
    prometheus.sees('ALERTS{alertname="AmqplugDroppedPublishes", alertstate="firing"}')


def test_the_binary_serves_every_series_that_the_alerts_name(watched):
    prometheus, _, _ = watched
    named = {name for alert in ALERTS.values() for name in re.findall(r"amqplug_\w+", alert["expr"])}
    assert named - set(prometheus.ask("label/__name__/values")) == set()


# The run neither fills the memory nor lasts for minutes, so these are asked with a lower threshold.
LOWERED = {"AmqplugMemoryNearLimit": ("> 0.5", ">= 0"), "AmqplugConsumerStalled": ("> 15 * 60", ">= 0")}


@pytest.mark.parametrize("name", sorted(ALERTS.keys() - {"AmqplugNotScraped"}))
def test_a_real_fault_meets_the_condition_and_has_the_labels_of_the_summary(watched, name):
    prometheus, _, _ = watched
    found = prometheus.ever(ALERTS[name]["expr"].replace(*LOWERED.get(name, ("", ""))))
    assert found
    assert set(re.findall(r"\$labels\.(\w+)", ALERTS[name]["annotations"]["summary"])) <= found[0].keys()


@pytest.mark.parametrize("name", ALERTS)
def test_the_command_in_the_summary_runs(watched, name):
    _, proxy, _ = watched
    arguments = shlex.split(re.search(r"Run `amqplug (.*?)`", ALERTS[name]["annotations"]["summary"])[1])
    # A tap runs until it is stopped or has printed so many lines.
    proxy.control(*arguments, *{"top": ["-n", "1", "-i", "100ms"], "tap": ["--help"]}.get(arguments[0], []))


def expand(query, values):
    """As Grafana does. An unknown variable is an error."""
    known = {"__rate_interval": "1m", "__range": "1h"} | values
    return re.sub(r"\$(\w+)", lambda found: known[found[1]], query)


def choices(prometheus, name, values):
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", expand(VARIABLES[name]["query"], values)).groups()
    return prometheus.ask(f"label/{label}/values", **{"match[]": selector})


def any_of(values):
    return "(" + "|".join(value.replace(".", r"\\.") for value in values) + ")"


def test_the_variables_offer_the_proxy_and_the_vhost(watched):
    prometheus, proxy, vhost = watched
    assert list(VARIABLES) == ["datasource", "instance", "vhost"]
    instances = choices(prometheus, "instance", {})
    assert instances == [f"127.0.0.1:{proxy.http_port}"]
    assert choices(prometheus, "vhost", {"instance": any_of(instances)}) == [vhost]


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_the_panel_has_an_answer(watched, title):
    prometheus, _, vhost = watched
    instance = any_of(choices(prometheus, "instance", {}))
    assert PANELS[title]["targets"]
    for target in PANELS[title]["targets"]:
        assert target["datasource"]["uid"] == PANELS[title]["datasource"]["uid"] == "${datasource}"
        for chosen in vhost, VARIABLES["vhost"]["allValue"]:
            found = prometheus.ever(expand(target["expr"], {"instance": instance, "vhost": chosen}))
            assert found, target["expr"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0].keys()
        assert not prometheus.ever(expand(target["expr"], {"instance": "elsewhere", "vhost": vhost}))


def test_no_panel_escapes_the_tests():
    """A folded row holds its panels, and a repeated title would hide one."""
    rows = [panel for panel in DASHBOARD["panels"] if panel["type"] == "row"]
    assert not any(row["panels"] for row in rows)
    assert len(rows) + len(PANELS) == len(DASHBOARD["panels"])
