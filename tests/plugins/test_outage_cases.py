"""`plugin test` plays the events of the outages interface to the bundled reconnect."""

import pytest

from harness import run_amqplug
from harness.puppet import FIXTURE, script, toml


def play(tmp_path, cases, config=None, plugin="reconnect"):
    tables = ("[[case]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in case.items()) for case in cases)
    (path := tmp_path / "cases.toml").write_text(f"config = {toml(config or {})}\n{''.join(tables)}")
    return run_amqplug("plugin", "test", plugin, path)


def assert_pass(tmp_path, cases, config=None, **options):
    done = play(tmp_path, cases, config, **options)
    assert done.stdout.endswith(f"{len(cases)} passed, 0 failed\n"), done.stdout + done.stderr


def setback(kind, expect, product="", **details):
    return {"client": {"properties": {"product": product}}, "setback": {"kind": kind} | details, "expect": expect}


def held(deliveries, queue="jobs", **traits):
    return [{"queue": queue, "deliveries": deliveries} | traits]


def wait(duration):
    return {"verdict": "wait", "duration": duration}


@pytest.mark.parametrize(
    ("config", "changed"),
    [
        ({}, {}),
        ({"in_doubt": "nack"}, {"resend_confirmed": False}),
        ({"resend_unconfirmed": True}, {"resend_unconfirmed": True}),
        ({"reattach": False}, {"reattach": False}),
        ({"redeclare": "transient"}, {"redeclare_durable": False}),
    ],
    ids=str,
)
def test_each_setting_changes_its_term(tmp_path, config, changed):
    usual = {"resend_confirmed": True, "resend_unconfirmed": False, "reattach": True, "redeclare_durable": True}
    assert_pass(tmp_path, [{"terms": {}, "expect": usual | changed}], config)


def test_every_field_of_a_setback_reaches_the_plugin(tmp_path):
    cases = [
        setback("link-lost", "keep", holdings=held(3)),
        setback("link-lost", {"verdict": "tell", "metrics": {"clients_closed_total": 1}}, "py-amqp", holdings=held(1)),
        setback("link-lost", "keep", "py-amqp", holdings=held(1, exclusive=True)),
        setback("link-lost", "tell", holdings=held(1, "default.DQ")),
        setback("link-lost", "tell", uncopied_confirmed=1),
        setback("link-lost", "tell", uncopied_unconfirmed=1),
        setback("link-lost", "tell", untracked_deliveries=1),
        setback("link-lost", {"verdict": "tell", "log": "unknown outcome"}, unrepeatable=1),
        setback("link-lost", "tell", unrecorded_topology=True),
        setback("link-lost", "tell", request_age="14m"),
        setback("link-lost", "keep", request_age="16m"),
        setback("link-lost", "tell", holdings=held(0, "locks.a")),
        setback("link-lost", "keep", holdings=held(0, "locks.a"), planned=True),
        setback("link-lost", "tell", holdings=held(0, "locks.a", auto_delete=True), planned=True),
        setback("deliveries-gone", wait("250ms"), holdings=held(2)),
        setback("deliveries-gone", wait("2s"), holdings=held(2), waited="5s", idle_for="1s"),
        setback("deliveries-gone", "tell", holdings=held(2), waited="5s", idle_for="3s"),
        setback("deliveries-gone", "keep", holdings=held(1), waited="5s", idle_for="5s"),
        setback("deliveries-gone", "tell", holdings=held(1, single_active_consumer=True), waited="250ms"),
        setback("refused", {"verdict": "tell", "log": "no such queue"}, item="consumer", text="no such queue"),
        setback("refused", "keep", item="consumer", name="optional"),
        setback("refused", wait("10s"), item="binding", code=404, waited="2s"),
        setback("refused", "tell", item="binding", code=404, waited="12s"),
        setback("refused", "tell", item="binding", code=403),
    ]
    rules = [{"queue": "locks.*", "action": "tell"}, {"queue": "optional", "action": "hold"}]
    assert_pass(tmp_path, cases, {"rules": rules})


def test_a_backlog_that_a_drain_has_waited_for_in_vain_is_told(tmp_path):
    tell = {"verdict": "tell", "log": "has not read to the end"}
    cases = [
        setback("link-lost", tell, holdings=held(2, exclusive=True), planned=True),
        setback("link-lost", "tell", holdings=held(2, auto_delete=True), planned=True),
        setback("link-lost", "keep", holdings=held(0, exclusive=True), planned=True),
        setback("link-lost", "keep", holdings=held(2), planned=True),
    ]
    assert_pass(tmp_path, cases)


def test_with_no_opinion_nothing_is_copied_and_the_client_is_kept(tmp_path):
    nothing = dict.fromkeys(["resend_confirmed", "resend_unconfirmed", "reattach", "redeclare_durable"], False)
    cases = [{"terms": {}, "expect": nothing}, setback("link-lost", "keep", uncopied_confirmed=1)]
    assert_pass(tmp_path, cases, script(links=True), plugin=FIXTURE)


def test_a_difference_fails_and_is_named(tmp_path):
    done = play(tmp_path, [{"terms": {}, "expect": {"reattach": False}}, setback("link-lost", "tell")])
    assert done.returncode == 1
    assert "reattach: expected false, got true" in done.stdout and 'expected "tell", got "keep"' in done.stdout


def test_an_unknown_kind_is_named(tmp_path):
    done = play(tmp_path, [setback("link-lots", "keep")])
    assert done.returncode == 1 and "link-lots" in done.stderr
