"""What holds for the settings of every bundled policy, and for the manual's examples of them."""

import re
import tomllib

import pytest

from harness import ROOT, run_amqplug
from harness.outage import plugin

BUNDLED = sorted(path.stem for path in (ROOT / "host/bundled").glob("*.wasm"))
PAGES = [ROOT / "docs/policies.md", *sorted((ROOT / "docs/policies").glob("*.md"))]


@pytest.fixture
def check(tmp_path):
    def run(config):
        (tmp_path / "amqplug.toml").write_text(f'upstream = "amqp://127.0.0.1"\n{config}')
        return run_amqplug("check", "-c", tmp_path / "amqplug.toml", env={"TOKEN": "secret"})

    return run


@pytest.mark.parametrize("name", BUNDLED)
def test_an_unknown_setting_is_named(name):
    done = run_amqplug("plugin", "check", name, "--config", "colour = 1")
    assert done.returncode != 0 and "unknown setting `colour`" in done.stdout + done.stderr


def test_the_manuals_examples_load_without_a_warning_and_cover_every_policy(check, tmp_path, bcrypt_line):
    (tmp_path / "passwords").write_text(bcrypt_line("shop", "secret"))
    (tmp_path / "broker-password").write_text("secret")
    (tmp_path / "order.json").write_text("{}")
    assert sorted(re.findall(r"^\| \[`(.+?)`\]", PAGES[0].read_text(), re.MULTILINE)) == BUNDLED
    pages = "".join(page.read_text() for page in PAGES)
    examples = re.findall("^```toml\n(.*?)^```", pages, re.MULTILINE | re.DOTALL)
    assert {table["name"] for text in examples for table in tomllib.loads(text)["plugin"]} == set(BUNDLED)
    for text in examples:
        done = check(text)
        assert done.returncode == 0 and ("WARN" in done.stderr) == ("chaos" in text), done.stderr


def test_check_warns_of_an_order_that_defeats_a_rule(check):
    validate, delay = plugin("validate", rules=[{"exchange": "mail", "json": True}]), plugin("delay")
    assert "WARN" not in check(validate + delay).stderr
    done = check(delay + validate)
    assert done.returncode == 0 and "put validate before delay" in done.stderr


def test_check_warns_of_a_rule_that_lets_a_queue_be_bound_anywhere(check):
    done = check(plugin("access", default="deny", rules=[{"action": "allow", "user": "shop", "queue": "shop.*"}]))
    assert done.returncode == 0 and "rules[0] allows binding its queues to any exchange" in done.stderr
