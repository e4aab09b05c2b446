"""Under OAuth 2 the broker ignores the user name, so policies go by the token's subject."""

import base64
import hmac
import json
import time

import pytest

from harness import eventually, unique
from harness.outage import plugin, round_trip
from harness.proxy import refused_with

pytestmark = pytest.mark.both_brokers

KEY = b"a signing key that only these tests use"
ONLY_ADMIN = 'default = "deny"\nrules = [{ action = "allow", user = "admin" }]'


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def token(lifetime=3600, key=KEY, **claims):
    scope = [f"rabbitmq.{right}:*/*" for right in ("configure", "read", "write")]
    claims |= {"aud": ["rabbitmq"], "scope": scope, "exp": int(time.time()) + lifetime}
    signed = ".".join(encoded(json.dumps(part).encode()) for part in ({"alg": "HS256", "kid": "tests"}, claims))
    return f"{signed}.{encoded(hmac.digest(key, signed.encode(), 'sha256'))}"


@pytest.fixture(scope="module")
def node(make_broker):
    made = make_broker("auth_backends.1 = rabbit_auth_backend_oauth2\nauth_backends.2 = internal")
    made.plugins = ["rabbitmq_auth_backend_oauth2"]
    key = f'#{{<<"alg">> => <<"HS256">>, <<"kty">> => <<"oct">>, <<"k">> => <<"{encoded(KEY)}">>}}'
    keys = f'{{key_config, [{{signing_keys, #{{<<"tests">> => {{map, {key}}}}}}}]}}'
    settings = f'[{{rabbitmq_auth_backend_oauth2, [{{resource_server_id, <<"rabbitmq">>}}, {keys}]}}].\n'
    (made.folder / "advanced.config").write_text(settings)
    return made.start()


def test_access_cannot_be_had_by_claiming_a_name(start_policy):
    proxy = start_policy("access", ONLY_ADMIN)
    assert refused_with(proxy, user="admin", password=token(sub="mallory")) == 403
    assert refused_with(proxy, user="admin", password=token(sub="admin", key=b"another key")) == 403
    round_trip(proxy.connect(user="anything", password=token(sub="admin")).channel())


def test_nor_by_spelling_a_token_differently(start_policy, node):
    tokens = (token(sub="mallory", padding="x" * length).split(".") for length in range(3))
    header, claims, signature = next(parts for parts in tokens if len(parts[1]) % 4)
    # The last character has bits to spare, and this sets the lowest.
    respelled = f"{header}.{claims[:-1]}{chr(ord(claims[-1]) + 1)}.{signature}"
    node.connect(user="admin", password=respelled).close()
    assert refused_with(start_policy("access", ONLY_ADMIN), user="admin", password=respelled) == 403
    proxy = start_policy("access", 'default = "allow"\nrules = [{ action = "deny", user = "mallory" }]')
    assert refused_with(proxy, user="admin", password=respelled) == 403
    assert refused_with(proxy, user="mallory", password=token(sub="ann")) is None


def test_a_long_password_with_two_dots_is_no_token(start_policy, relay, node):
    login = {"user": unique("user"), "password": "correct.horse." + "battery-staple" * 5}
    node.add_user(login["user"], login["password"])
    proxy = start_policy("access", ONLY_ADMIN.replace("admin", login["user"]))
    round_trip(proxy.connect(**login).channel())
    assert not relay.received("connection.close", reply_code=403)


def test_an_ordinary_user_whose_password_looks_like_a_token_keeps_their_name(start_proxy, start_policy, node, queue):
    login = {"user": unique("user"), "password": token(sub="admin", key=b"another key")}
    node.add_user(login["user"], login["password"])
    assert refused_with(start_policy("access", ONLY_ADMIN), **login) == 403
    proxy = start_proxy(plugin("stamp"))
    for _ in range(2):
        proxy.connect(**login).channel(confirm=True).publish_confirmed(queue)
        assert node.take(queue, 1)[0].properties["headers"]["x-amqplug-user"] == login["user"]
    assert refused_with(proxy, user="admin", password=login["password"]) == 403


@pytest.mark.parametrize(
    ("config", "claims", "expected"),
    [
        ("", {"sub": "ann", "client_id": "shop"}, "ann"),
        ("", {"client_id": "shop"}, "shop"),
        ("[auth]\ntrust_name_with_token = true\n", {"sub": "ann"}, "claimed"),
    ],
    ids=["sub", "client_id", "trust_name_with_token"],
)
def test_stamp_and_the_list_of_clients_name_the_subject(start_proxy, node, queue, config, claims, expected):
    proxy, password = start_proxy(config + plugin("stamp")), token(**claims)
    proxy.connect(user="claimed", password=password).channel(confirm=True).publish_confirmed(queue)
    assert node.take(queue, 1)[0].properties["headers"]["x-amqplug-user"] == expected
    assert [client["user"] for client in proxy.json("clients")] == [expected]
    assert password not in proxy.log


def test_a_new_name_is_no_new_budget(start_policy, queue):
    proxy = start_policy("rate-limit", 'rules = [{ user = "batch", messages = 0.02 }]')
    first, second, other = (
        proxy.connect(user=name, password=token(sub=subject)).channel(confirm=True)
        for name, subject in [("one", "batch"), ("two", "batch"), ("batch", "web")]
    )
    for _ in range(3):
        other.publish_confirmed(queue)
    assert proxy.metric("amqplug_plugin_rate_limit_delayed_total") == 0
    first.publish(queue)
    second.publish(queue)
    eventually(lambda: proxy.metric("amqplug_plugin_rate_limit_delayed_total"))


@pytest.mark.parametrize("broker_is", ["up", "down"])
def test_a_token_is_not_admitted_past_its_expiry(start_proxy, relay, broker_is):
    proxy = start_proxy('[auth]\nrecheck_after = "10m"\nadmit_in_outage = "10m"\n')
    password, expired_by = token(lifetime=4, sub="ann"), time.time() + 4
    for _ in range(2):
        assert refused_with(proxy, password=password) is None
    assert len(relay.sent("connection.start-ok")) == 1
    if broker_is == "down":
        relay.refuse()
        relay.cut()
    eventually(lambda: time.time() > expired_by)
    assert refused_with(proxy, password=password) == (403 if broker_is == "up" else 320)
