"""`plugin test`, and with it the component that was built against version 0.1.0 of the WIT."""

import os
import subprocess

import pytest

from harness import BINARY, run_amqplug
from harness.puppet import FIXTURE, ROUTE, WHOLE, change, guest, reject, rule, script, table, toml

CASES = FIXTURE.with_name("cases.toml")


def play(tmp_path, settings, text, plugin=None):
    (path := tmp_path / "cases.toml").write_text(f"config = {toml(settings)}\n{text}")
    return run_amqplug("plugin", "test", plugin or guest(), path)


def test_the_fixture_still_loads_and_passes_its_cases():
    done = run_amqplug("plugin", "test", FIXTURE, CASES)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(f"{CASES.read_text().count('[[case]]')} passed, 0 failed\n")
    assert "does not subscribe" not in done.stdout


def test_the_fixture_is_still_asked_to_screen(tmp_path):
    settings = script(rule("screen", when="fine", verdict=True), rule("publish", verdict=reject()), publishes=ROUTE)
    cases = '[[case]]\npublish = { exchange = "fine" }\nexpect = "forward"\n[[case]]\npublish = {}\nexpect = "reject"'
    assert play(tmp_path, settings, cases, FIXTURE).stdout.endswith("2 passed, 0 failed\n")


def test_a_failure_shows_in_the_status_though_nobody_reads(tmp_path):
    (path := tmp_path / "cases.toml").write_text('[[case]]\npublish = {}\nexpect = "reject"')
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as unread:
        assert subprocess.run([BINARY, "plugin", "test", "stamp", path], stdout=unread).returncode == 1
        assert subprocess.run([BINARY, "plugin", "new", tmp_path / "mine"], stdout=unread).returncode == 0


def test_the_fixture_still_filters_live_traffic(start_proxy, node, queue):
    settings = script(rule("publish", {"number": "n"}), publishes=WHOLE, clients=True, closes=True, links=True)
    proxy = start_proxy(table(settings, path=FIXTURE))
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    assert node.take(queue, 1)[0].properties["headers"] == {"n": 1}


@pytest.mark.parametrize(
    ("expect", "complaint"),
    [
        ('"forward"', 'verdict: expected "forward", got "change"'),
        ("{ headers = { seen = 2 } }", "headers.seen: expected 2, got 1"),
        ('{ without_headers = ["seen"] }', "headers.seen: expected none"),
        ('{ verdcit = "change" }', 'verdcit: expected "change", got nothing'),
        ('{ log = "never said" }', 'no line contains "never said"'),
        ('{ actions = [{ action = "close-client" }] }', "actions: expected"),
        ("{ metrics = { seen_total = 1 } }", "metrics.seen_total: expected 1, got nothing"),
    ],
)
def test_a_difference_fails_and_is_named(tmp_path, expect, complaint):
    settings = script(rule("publish", verdict=change({"seen": 1})), publishes=ROUTE)
    cases = f'[[case]]\nname = "wrong"\npublish = {{}}\nexpect = {expect}\n[[case]]\npublish = {{}}\nexpect = "change"'
    done = play(tmp_path, settings, cases)
    assert done.returncode == 1
    assert "FAIL wrong" in done.stdout and complaint in done.stdout and done.stdout.endswith("1 passed, 1 failed\n")


def test_a_fault_fails_a_case_that_names_no_verdict_and_spares_the_next(tmp_path):
    settings = script(rule("publish", "loop", when="poison"), rule("publish", verdict=reject()), publishes=ROUTE)
    poison = '[[case]]\npublish = { routing_key = "poison" }\nexpect = { actions = [] }\n'
    done = play(tmp_path, settings, poison * 6 + '[[case]]\npublish = {}\nexpect = "reject"')
    assert done.stdout.count("past its deadline") == 6 and done.stdout.endswith("1 passed, 6 failed\n")


def test_an_event_without_a_subscription_is_pointed_out(tmp_path):
    assert "does not subscribe" in play(tmp_path, script(), '[[case]]\nlogin = {}\nexpect = "allow"').stdout


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no [[case]]"),
        ("[[case]\n", "line 2"),
        ('[[case]]\nexpect = "forward"', "line 2: a case needs exactly one of: login"),
        ('[[case]]\nlogin = {}\ngone = {}\nexpect = "done"', "exactly one"),
        ("[[case]]\nlogin = {}", "missing field `expect`"),
        ("[[case]]\nlogin = {}\nexpect = {}", "expect must be"),
        ('[[case]]\npublish = { routingkey = "k" }\nexpect = "forward"', "unknown field `routingkey`"),
        ('[[case]]\nmethod = { name = "connection.start" }\nexpect = "forward"', "not the name of a channel's method"),
        ('[[case]]\nmethod = { name = "basic.ack", raw = [1] }\nexpect = "forward"', "ends too early"),
        (f'[[case]]\npublish = {{ exchange = "{"x" * 256}" }}\nexpect = "forward"', "too long"),
        ('[[case]]\nlogin = {}\nclient = { address = "here" }\nexpect = "allow"', "not an IP address"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, reason):
    done = play(tmp_path, script(), text)
    assert done.returncode == 1 and reason in done.stderr and "cases.toml" in done.stderr


def test_a_publish_outside_the_plugins_routes_names_them(tmp_path):
    case = '[[case]]\npublish = { routing_key = "panic" }\nexpect = "forward"'
    done = play(tmp_path, {"batches": True, "routes": [["orders", "eu.*"]]}, case, guest("sorter"))
    assert done.returncode == 0 and 'only to publishes to "orders" with key "eu.*"' in done.stdout


def test_routes_without_a_subscription_to_publishes_are_refused(tmp_path):
    settings = {"batches": True, "routes": [["orders", "*"]], "forgetful": True}
    done = play(tmp_path, settings, '[[case]]\npublish = {}\nexpect = "forward"', guest("sorter"))
    assert done.returncode == 1 and "it adds routes but does not subscribe to publishes" in done.stderr
