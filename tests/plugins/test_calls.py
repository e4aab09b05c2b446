"""Broker calls, HTTP requests and the grants that they need."""

import threading

import pytest

from harness import eventually, run_amqplug, stays, unique, web
from harness.actor import UNUSED_HOST, declare_queue, publish, request, seen, table, traced
from harness.certificates import Authority
from harness.memory import check_peak, flood, meanwhile
from harness.outage import begin_outage
from harness.puppet import ROUTE, TRACE, guest, lines, rule, script
from harness.puppet import table as puppet
from harness.relay import TO_BROKER, Link


@pytest.fixture
def results_of(start_proxy):
    """Has a client's publish lead to these steps, and gives their results."""

    def run(*steps, count=1, more=(), options=None, login=None, env=None):
        rules = [rule("publish", "absorb", *steps), *more]
        proxy = start_proxy(TRACE + table(*rules, options=options, publishes=ROUTE), env=env)
        proxy.connect(**(login or {})).channel(confirm=True).publish_confirmed("key", b"body", message_id="m")
        return [result for _, result in seen(proxy, "result", count)]

    return run


@pytest.mark.both_brokers
def test_declares_binds_and_publishes_run_in_order(results_of, node):
    first, second, name = unique("exchange"), unique("exchange"), unique("queue")
    shape = {"kind": "fanout", "passive": False, "durable": True, "auto_delete": True, "internal": False}
    binding = {"routing_key": "", "arguments": []}
    results = results_of(
        *[{"declare_exchange": {"name": it, "arguments": []} | shape} for it in (first, second)],
        declare_queue(name),
        {"bind_exchange": {"source": first, "destination": second} | binding},
        {"bind_queue": {"source": second, "destination": name} | binding},
        publish("", first),
        publish(name, copy=False, body=list(b"fresh")),
        count=7,
    )
    assert results == ["Done", "Done", {"Declared": {"queue": name, "messages": 0, "consumers": 0}}, *["Done"] * 4]
    assert [(it.body, it.properties) for it in node.take(name, 2)] == [(b"body", {"message_id": "m"}), (b"fresh", {})]


@pytest.mark.both_brokers
def test_failures_are_results_and_the_next_call_works(results_of, queue, make_queue):
    full = make_queue(arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    more = [
        rule("result", publish(full, copy=False), when="Returned"),
        rule("result", declare_queue(unique("missing"), passive=True), publish(queue, copy=False), when="Nacked"),
        rule("result", {"note": "again"}, publish(queue, copy=False), when='["",{"Failed":{"Refused"'),
    ]
    returned, nacked, *rest = results_of(publish("nowhere", mandatory=True), count=6, more=more)
    assert [returned, nacked] == [{"Failed": "Returned"}, {"Failed": "Nacked"}]
    assert [it["Failed"]["Refused"]["code"] for it in rest[:2]] == [404, 404] and rest[2:] == ["Done", "Done"]


def test_a_call_has_the_permissions_of_its_client(results_of, node, user, queue):
    node.permit(user["user"], pattern="nothing")
    (result,) = results_of(publish(queue), login=user)
    assert result["Failed"]["Refused"]["code"] == 403 and node.count(queue) == 0


@pytest.mark.both_brokers
def test_a_fetched_message_is_moved_or_comes_back(results_of, node, queue, make_queue):
    other = make_queue()
    node.fill(queue, [b"moved", b"forgotten"], message_id="f")
    move = rule("result", publish(other), {"settle": "Ack"}, when=str(list(b"moved")).replace(" ", ""))
    results = results_of({"get": queue}, {"timeout": 3000}, {"get": queue}, {"get": make_queue()}, count=5, more=[move])
    assert [bytes(it["Fetched"]["body"]) for it in results if "Fetched" in it] == [b"moved", b"forgotten"]
    assert "Empty" in results
    assert node.take(other, 1)[0].properties == {"message_id": "f"}
    assert node.take(queue, 1)[0].body == b"forgotten"
    stays(lambda: node.count(queue) == 0, "the queue to be empty")


def test_no_plugin_sees_a_call_and_its_channel_ends(start_proxy, node, queue, make_queue):
    audit, everything = make_queue(), [{"direction": "ToBroker", "class_id": 0, "method_id": 0}]
    watcher = puppet(script(clients=True, publishes=ROUTE, methods=everything, closes=True))
    proxy = start_proxy(TRACE + table(rule("publish", publish(audit)), publishes=ROUTE) + watcher)
    client = proxy.connect()
    client.channel().publish(queue)
    client.close()
    assert seen(proxy, "result") == [["", "Done"]]
    proxy.wait_for_metric("amqplug_clients", 0)
    assert (node.count(queue), node.count(audit), len(traced(proxy, "publish"))) == (1, 1, 1)
    assert not any(audit in line["message"] or "confirm" in line["message"] for line in lines(proxy))
    assert proxy.metric("amqplug_plugins_calls_total", plugin="puppet", event="login") == 1


def test_a_call_outlasts_an_outage_or_times_out_in_it(start_proxy, relay, node, queue):
    steps = ["absorb", publish(queue), {"note": "short"}, {"timeout": 200}, publish(queue)]
    proxy = start_proxy(TRACE + table(rule("publish", *steps), publishes=ROUTE))
    channel = proxy.connect().channel()
    begin_outage(proxy, relay)
    channel.publish("key")
    assert seen(proxy, "result") == [["short", {"Failed": "TimedOut"}]]
    relay.resume()
    assert seen(proxy, "result", 2)[1] == ["", "Done"] and node.count(queue) == 1


def test_a_call_that_faults_sends_nothing(start_proxy, node, queue, make_queue):
    audit = make_queue()
    proxy = start_proxy(table(rule("publish", publish(audit), "panic"), options={"on_error": "skip"}, publishes=ROUTE))
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    stays(lambda: node.count(audit) == 0, "the audit queue to be empty")


def test_a_plugin_that_multiplies_its_calls_holds_up_nobody(start_proxy, queue):
    flood = {"repeat": [1000, {"wait": 0}]}
    rules = [rule("publish", flood, when='"size":0,'), rule("result", flood)]
    proxy = start_proxy(table(*rules, options={"memory": "8MiB", "on_error": "skip"}, publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    proxy.wait_for_log("although it has too much open")
    proxy.connect().channel(confirm=True).publish_confirmed(queue, b"x")
    assert proxy.peak_memory() < 100 << 20


def test_a_request_and_its_response_pass_whole(results_of):
    with web.serve(lambda _: (418, {"X-Answer": "a"}, b"tea")) as site:
        step = request(f"{site.url}/ask?q=1", "post", b"question", authorization="Bearer t")
        (result,) = results_of(step, options={"http": {"hosts": site.url}}, env={"ALL_PROXY": UNUSED_HOST})
    (asked,), response = site.requests, result["Responded"]
    assert (asked.method, asked.path, asked.body, asked.headers["authorization"]) == (
        "POST",
        "/ask?q=1",
        b"question",
        "Bearer t",
    )
    assert (response["status"], bytes(response["body"])) == (418, b"tea")
    assert {"name": "x-answer", "value": "a"} in response["headers"]


def test_requests_reach_only_the_listed_hosts(results_of):
    with (
        web.serve(lambda _: (200, {}, b"")) as other,
        web.serve(lambda _: (302, {"location": other.url}, b"")) as site,
    ):
        steps = [
            request(other.url),
            request(site.url.replace("http", "https")),
            request(f"{site.url}@{other.url[7:]}"),
            request(site.url, host=other.url[7:]),
            request(site.url, note="a\r\nhost: b"),
            request(site.url),
        ]
        *refused, redirect = results_of(*steps, count=6, options={"http": {"hosts": [site.url]}})
    assert all(it["Failed"]["Unreachable"] for it in refused) and redirect["Responded"]["status"] == 302
    assert (len(site.requests), other.requests) == (1, [])


def test_a_certificate_is_checked(results_of, tmp_path):
    authority = Authority(tmp_path)
    with web.serve(lambda _: (200, {}, b""), authority.issue()) as site:
        options = {"http": {"hosts": [site.url]}}
        (untrusted,) = results_of(request(site.url), options=options)
        (trusted,) = results_of(request(site.url), options=options, env={"SSL_CERT_FILE": str(authority.cert)})
    assert "certificate" in untrusted["Failed"]["Unreachable"] and trusted["Responded"]["status"] == 200


def test_sizes_have_a_limit(results_of):
    with web.serve(lambda it: (200, {}, bytes(int(it.path[1:])))) as site:
        options = {"http": {"hosts": [site.url], "max_size": 100, "in_flight": 1}}
        steps = [request(f"{site.url}/0", "POST", bytes(101)), request(f"{site.url}/100"), request(f"{site.url}/101")]
        sent, fits, received = results_of(*steps, count=3, options=options)
    assert len(fits["Responded"]["body"]) == 100
    assert all("http.max_size" in it["Failed"]["Unreachable"] for it in (sent, received))


def test_a_silent_service_holds_few_requests_and_no_traffic(start_proxy, queue):
    over = threading.Event()
    with web.serve(lambda _: (over.wait(), (200, {}, b""))[1]) as site:
        options = {"http": {"hosts": [site.url], "in_flight": 2, "timeout": "5s"}}
        rules = [rule("publish", {"repeat": [6, request(site.url)]}, when='"size":0,')]
        proxy = start_proxy(TRACE + table(*rules, options=options, publishes=ROUTE))
        channel = proxy.connect().channel(confirm=True)
        channel.publish_confirmed(queue)
        eventually(lambda: len(site.requests) == 2, "two requests")
        channel.publish_confirmed(queue, b"x")
        assert (len(site.requests), traced(proxy, "result")) == (2, [])
        assert seen(proxy, "result", 6) == [["", {"Failed": "TimedOut"}]] * 6
        over.set()


def test_what_is_not_granted_does_not_load(tmp_path, proxy):
    (tmp_path / "a.toml").write_text(table(options={"grant": "broker", "http": {}}))
    error = run_amqplug("check", tmp_path / "a.toml", env={"AMQP_URL": "amqp://127.0.0.1"}).stderr
    assert 'grant = ["broker", "names", "passwords"]' in error and "http.hosts = [" in error

    load = ["plugin", "load", guest("actor"), "--config", str(script()).replace("'", '"').lower()]
    assert "--grant broker,names,passwords" in proxy.control(*load, check=False).stderr
    proxy.control(*load, "--grant", "broker,names,passwords", "--http-host", UNUSED_HOST)
    assert f"actor is granted broker, names, passwords, http {UNUSED_HOST}" in proxy.control("plugin", "list").stdout


def test_a_password_shows_only_during_the_login_and_secure_bytes_differ(start_proxy, user):
    rules = [rule(event, "password", {"secure_bytes": 16}) for event in ("login", "publish")]
    proxy = start_proxy(TRACE + table(*rules, clients=True, publishes=ROUTE))
    proxy.connect(**user).channel().publish("key")
    first, second = seen(proxy, "secure_bytes", 2)
    assert traced(proxy, "password") == [len(user["password"]), None] and user["password"] not in proxy.log
    assert len(first) == 16 and first != second


def test_a_call_that_keeps_ending_its_link_gets_one_of_its_own(start_proxy, relay, node, queue, make_queue):
    audit = make_queue()
    proxy = start_proxy(TRACE + table(rule("publish", "absorb", publish(audit), when='"size":0,'), publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)

    def cut_twice(link):
        link.cut()
        relay.before(TO_BROKER, "basic.publish", Link.cut)

    relay.before(TO_BROKER, "basic.publish", cut_twice)
    channel.publish(queue)
    assert seen(proxy, "result") == [["", "Done"]]
    channel.publish_confirmed(queue, b"x")
    assert proxy.metric("amqplug_pins_total", reason="suspect") == 1
    assert relay.link_of("basic.publish", routing_key=audit) is not relay.link_of("basic.publish", routing_key=queue)


def test_a_copy_of_a_direct_reply_to_request_is_taken(start_proxy, node, queue, make_queue):
    audit = make_queue()
    channel = start_proxy(table(rule("publish", publish(audit)), publishes=ROUTE)).connect().channel()
    channel.consume("amq.rabbitmq.reply-to", no_ack=True)
    channel.publish(queue, reply_to="amq.rabbitmq.reply-to", message_id="m")
    assert node.take(audit, 1)[0].properties == {"message_id": "m"}


@pytest.mark.parametrize("in_outage", [False, True])
def test_copies_get_through_while_their_originals_fill_the_memory(start_proxy, relay, in_outage):
    rules = [rule("publish", {"defer": 600_000}, publish("nowhere")), rule("result", {"resume": ""}, when="Done")]
    proxy = start_proxy('[limits]\nbuffer_total = "8MiB"\n' + table(*rules, publishes=ROUTE))
    channels = [proxy.connect().channel(confirm=True) for _ in range(20)]
    if in_outage:
        begin_outage(proxy, relay)
    with meanwhile(flood(20, 256 << 10), channels):
        eventually(lambda: proxy.metric("amqplug_memory_waits_total"), "the memory to fill")
        relay.resume()
    assert proxy.metric("amqplug_plugins_faults_total") == 0
    check_peak(proxy, 8 << 20)
