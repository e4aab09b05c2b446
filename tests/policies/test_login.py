import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually, free_port, run_amqplug
from harness.outage import plugin, round_trip
from harness.proxy import refused_with
from harness.web import serve

pytestmark = pytest.mark.both_brokers

METRIC = "amqplug_plugin_login_"
APP = {"user": "app", "password": "sésame"}
AS_GUEST = {"broker_user": "guest", "broker_password": "guest"}


def with_file(path, *rules):
    table = plugin("login", rules=rules or [AS_GUEST])
    return table.replace("[plugin.config]", f'secrets.passwords.file = "{path}"\n[plugin.config]')


def with_service(url, **config):
    table = plugin("login", url=f"{url}/login", **config)
    return table.replace("[plugin.config]", f'http.hosts = "{url}"\n[plugin.config]')


@pytest.fixture
def passwords(tmp_path, bcrypt_line):
    argon2 = subprocess.run(["argon2", "some salt", "-id", "-e"], input=b"other", capture_output=True, check=True)
    lines = f"\ufeff{bcrypt_line(*APP.values())}# A comment\n\nother:{argon2.stdout.decode()}"
    (tmp_path / "passwords").write_text(lines, newline="\r\n")
    return tmp_path / "passwords"


def test_a_file_admits_its_users_as_their_rules_say(start_proxy, relay, node, passwords, user, vhost):
    node.permit(user["user"], vhost)
    mapped = {"broker_user": user["user"], "broker_password": user["password"], "broker_vhost": vhost}
    proxy = start_proxy(with_file(passwords, {"user": "app", "vhost": "shop"} | mapped, {"user": "other"} | AS_GUEST))
    channel = proxy.connect(**APP, vhost="shop").channel(confirm=True)
    channel.publish_confirmed(channel.declare("jobs", durable=True), user_id=user["user"])
    assert node.count("jobs", vhost=vhost) == 1
    assert refused_with(proxy, user="other", password="other") is None
    dials = len(relay.links)
    for login in [APP, APP | {"password": "other", "vhost": "shop"}, {"user": "nobody", "password": "sésame"}, user]:
        assert refused_with(proxy, **login) == 403
    assert len(relay.links) == dials
    assert [proxy.metric(METRIC + "logins_total", outcome=it) for it in ("admitted", "no_rule", "refused")] == [2, 1, 3]
    assert APP["password"] not in proxy.log and user["password"] not in proxy.log


def test_passwords_change_at_a_reload_and_clients_stay(start_proxy, node, passwords, bcrypt_line, user):
    def config(password):
        return with_file(passwords, {"broker_user": user["user"], "broker_password": password})

    proxy = start_proxy(config(user["password"]))
    channel = proxy.connect(**APP).channel()
    round_trip(channel)
    node.change_password(user["user"], "rotated")
    proxy.config_path.write_text(config("rotated"))
    proxy.control("reload")
    round_trip(proxy.connect(**APP).channel())
    round_trip(channel)

    passwords.write_text(bcrypt_line("app", "new"))
    proxy.control("reload")
    assert (refused_with(proxy, **APP), refused_with(proxy, user="app", password="new")) == (403, None)


def test_a_client_from_before_a_rotation_is_told_when_its_link_is_lost(start_proxy, node, passwords, user):
    def config(password):
        return with_file(passwords, {"broker_user": user["user"], "broker_password": password})

    proxy = start_proxy(config(user["password"]))
    channel = proxy.connect(**APP).channel()
    channel.consume(channel.declare(durable=True, auto_delete=True))
    node.change_password(user["user"], "rotated")
    proxy.config_path.write_text(config("rotated"))
    proxy.control("reload")
    node.close_connections(user["user"])
    assert channel.client.expect_closed().code == 320


def test_other_policies_see_the_applications_user(start_proxy, node, queue, passwords):
    access = plugin("access", rules=[{"action": "deny", "user": "other"}])
    proxy = start_proxy(with_file(passwords) + access + plugin("stamp"))
    proxy.connect(**APP).channel(confirm=True).publish_confirmed(queue)
    assert node.take(queue, 1)[0].properties["headers"]["x-amqplug-user"] == "app"
    assert refused_with(proxy, user="other", password="other") == 403


def test_traffic_flows_while_a_hash_is_checked_once_for_a_crowd(start_proxy, passwords, bcrypt_line):
    passwords.write_text(bcrypt_line(*APP.values()) + bcrypt_line("slow", "slow", cost=13))
    proxy = start_proxy(with_file(passwords).replace("[plugin.config]", '[plugin.config]\ntimeout = "30s"'))
    channel, trips = proxy.connect(**APP).channel(), 0
    with ThreadPoolExecutor(10) as pool:
        logins = [pool.submit(refused_with, proxy, user="slow", password="slow") for _ in range(10)]
        eventually(lambda: proxy.metric("amqplug_plugins_calls_total", plugin="login", event="login") >= 12)
        while proxy.metric(METRIC + "checks_total") == 1:
            round_trip(channel)
            trips += 1
        assert [login.result() for login in logins] == [None] * 10
    assert trips > 1 and proxy.metric(METRIC + "checks_total") == 2


def test_a_service_decides_and_its_answers_are_cached(start_proxy, node, vhost):
    def answer(request):
        if json.loads(request.body)["password"] != APP["password"]:
            return 403, {}, b""
        return 200, {}, json.dumps({"user": "guest", "password": "guest", "vhost": vhost}).encode()

    with serve(answer) as site:
        proxy = start_proxy(with_service(site.url, headers={"authorization": "Bearer t"}))
        for _ in range(3):
            proxy.connect(**APP, vhost="shop").channel().declare("jobs", durable=True)
        assert node.exists("jobs", vhost=vhost)
        assert refused_with(proxy, user="app", password="wrong", vhost="shop") == 403
    first, _ = site.requests
    assert json.loads(first.body) == APP | {"vhost": "shop", "address": "127.0.0.1"}
    assert (first.method, first.path, first.headers["authorization"]) == ("POST", "/login", "Bearer t")
    assert proxy.metric(METRIC + "cache_hits_total") == 2


@pytest.mark.parametrize("trouble", ["down", "silent", "500", "deny"])
def test_a_service_that_gives_no_clear_answer_admits_nobody(start_proxy, trouble):
    over = threading.Event()

    def answer(_):
        over.wait(30 if trouble == "silent" else 0)
        return (500, {}, b"") if trouble == "500" else (200, {}, b"deny")

    with serve(answer) as site:
        url = f"http://127.0.0.1:{free_port()}" if trouble == "down" else site.url
        proxy = start_proxy(with_service(url, timeout="500ms", rules=[AS_GUEST]))
        assert refused_with(proxy) == 320
        over.set()
    proxy.wait_for_log("cannot check a login")


def test_shadow_mode_only_counts(start_proxy, passwords):
    proxy = start_proxy(with_file(passwords).replace("[plugin.config]", 'mode = "shadow"\n[plugin.config]'))
    round_trip(proxy.connect().channel())
    proxy.wait_for_metric(METRIC + "logins_total", 1, outcome="refused")


def test_check_names_a_bad_line_and_an_unlisted_host(passwords, tmp_path):
    passwords.write_text("\napp:hunter2\n")
    unlisted = plugin("login", url="http://127.0.0.1:1/login")
    for config, cause in [(with_file(passwords), "line 2: it is neither"), (unlisted, "http.hosts")]:
        (tmp_path / "amqplug.toml").write_text(f'upstream = "amqp://127.0.0.1"\n{config}')
        done = run_amqplug("check", "-c", tmp_path / "amqplug.toml")
        assert done.returncode != 0 and cause in done.stderr and "hunter2" not in done.stderr
