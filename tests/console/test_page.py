"""The console in Chromium."""

import json
import re
import signal

from playwright.sync_api import expect

from harness import Proxy, eventually, unique
from harness.outage import PATIENT, begin_outage, plugin

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;</td>\u2069\u202egnp.exe"
AS_SHOWN = "<img src=x onerror=alert(1)>\"'&amp;</td>\\u2069\\u202egnp.exe"


def number(text):
    return float(text.replace(",", "").replace("\N{EN DASH}", "0"))


def make_a_mistake(client, exchange="missing"):
    channel = client.channel()
    channel.publish("", exchange=exchange)
    assert channel.expect_closed().code == 404


def test_an_idle_proxy_says_what_to_do(tab, proxy):
    expect(tab("#about")).to_contain_text(f"version {proxy.json('status')['version']} · pid {proxy.pid}")
    expect(tab("#picture")).to_contain_text(f"Point one at 127.0.0.1:{proxy.port}")
    expect(tab("#queues")).to_contain_text("No client is consuming")
    expect(tab("#exchanges")).to_contain_text("Nothing has been published")
    expect(tab("#history")).to_contain_text(f"started as pid {proxy.pid}")
    expect(tab(".notice")).to_have_count(0)
    expect(tab(".graph.published b")).to_have_text("0")
    assert not re.search("NaN|undefined|null|Infinity", tab("body").inner_html())


def test_the_figures_and_the_picture(start_proxy, open_tab, relay, user, queue):
    proxy = start_proxy(plugin("stamp", headers=["user"]), flags=["--console"])
    tab = open_tab(proxy)
    expect(tab("#state")).to_have_text("serving")
    publishers = [proxy.connect(**user).channel(confirm=True) for _ in range(3)]
    worker = proxy.connect(properties={"connection_name": "packer"}).channel()
    worker.consume(queue, prefetch=10)
    for channel in publishers:
        channel.publish_all(queue, [bytes(1024)] * 2)
        channel.confirms()
    worker.ack(worker.deliveries(6)[3], multiple=True)

    for label, figure in {"Clients": "4", "Consumers": "1", "Published": "6", "Delivered": "6"}.items():
        expect(tab.total(label)).to_have_text(figure)
    expect(tab("#totals")).to_contain_text("6 KiB in all")
    eventually(lambda: tab.total("Links").inner_text() == str(len(relay.open_links)))
    eventually(lambda: [tab.row("queues", queue)[it] for it in ("Consumers", "Unacked")] == ["1", "2"])
    assert "packer" in tab.row("logins", "guest")["Login"]

    logins, links, upstreams = (tab("#picture .column").nth(at).locator("li") for at in range(3))
    expect(logins).to_contain_text([f"{user['user']}3 clients", "guest1 client"])
    expect(logins.first).to_contain_text("1 Shared links, 0 Private links")
    expect(links.last).to_contain_text("Private links1")
    expect(upstreams).to_contain_text([f"127.0.0.1:{relay.port}up"])
    expect(tab("#picture path.private")).to_have_count(2)
    expect(tab(".graph.clients b")).to_have_text("4")
    expect(tab(".graph.published .line")).to_have_attribute("d", re.compile(r"^M[\d.]+,[\d.]+L"))

    [report] = [it for it in json.loads(proxy.http("/console/api/overview")[1])["plugins"] if it["name"] == "stamp"]
    eventually(lambda: number(tab.row("plugins", "stamp")["Calls"]) == report["calls"])
    stamp = tab.row("plugins", "stamp")
    assert stamp["Faults"] == "0" and stamp["Cost per call"].endswith("s")
    assert report["verdicts"] and all(
        f"{name} {count}" in stamp["Verdicts"] for name, count in report["verdicts"].items()
    )

    def has_rates():
        publishers[0].publish_confirmed(queue)
        worker.ack(worker.delivery())
        assert re.fullmatch(r"[\d.]+ (µs|ms|s)", tab.row("exchanges", "amq.default")["Mean confirm"])
        assert re.fullmatch(r"[\d.]+ (µs|ms|s)", tab.row("queues", queue)["Mean ack"])
        return number(tab.row("logins", user["user"])["Published/s"]) and number(
            tab.row("logins", "guest")["Delivered/s"]
        )

    eventually(has_rates)


def test_a_flooder_a_stuck_consumer_and_a_close_are_on_the_first_screen(tab, proxy, node, user, make_queue):
    stuck, busy = make_queue(), make_queue()
    node.fill(stuck, [b"job"])
    hung = proxy.connect(properties={"connection_name": "hung"}).channel()
    hung.consume(stuck)
    hung.delivery()
    healthy = proxy.connect().channel(confirm=True)
    healthy.consume(busy, no_ack=True)
    make_a_mistake(proxy.connect(properties={"connection_name": "clumsy"}))
    flooder = proxy.connect(**user, properties={"connection_name": "import"}).channel(confirm=True)

    def is_pointed_out():
        healthy.publish_confirmed(busy)
        flooder.publish_all("nowhere", [b""] * 2000, exchange="amq.direct")
        flooder.confirms()
        return tab.notice("Heavy publisher").count() and tab.notice("Stalled consumer").count()

    eventually(is_pointed_out)
    tab("#pause").click()
    [client] = [it["id"] for it in proxy.json("clients") if it["name"] == "hung"]
    expect(tab.notice("Heavy publisher")).to_contain_text(re.compile(f"{user['user']} publishes .* import"))
    expect(tab.notice("Stalled consumer")).to_contain_text(re.compile(f"Client {client} .* on {stuck}"))
    expect(tab.notice("Recent close")).to_contain_text(re.compile(r"\(clumsy\).* 404 NOT_FOUND"))
    for notice in tab(".notice").all():
        expect(notice).to_be_in_viewport()
    assert [tab.rows(it)[0]["names"][0] for it in ("logins", "exchanges")] == [user["user"], "amq.direct"]
    assert [row["names"][0] for row in tab.rows("queues")] == [stuck, busy]
    assert tab.rows("queues")[0]["Stalled"].endswith(f"client {client}") and not tab.rows("queues")[1]["Stalled"]


def test_hostile_and_long_names_stay_text_and_fit_a_phone(tab, proxy, node):
    suffix = unique("") + "W" * 150
    name = HOSTILE + suffix
    node.add_user(name, "secret")
    client = proxy.connect(user=name, password="secret", properties={"connection_name": name})
    channel = client.channel(confirm=True)
    channel.call("exchange.declare", exchange=name, type="fanout", auto_delete=True)
    channel.declare(name, exclusive=True)
    channel.call("queue.bind", queue=name, exchange=name)
    channel.consume(name)
    channel.publish_confirmed("", exchange=name)
    make_a_mistake(client, HOSTILE)

    for table in "logins", "exchanges", "queues":
        eventually(lambda table=table: tab.row(table, AS_SHOWN + suffix))
    for region in "#picture", "#notices", "#history":
        expect(tab(region)).to_contain_text(AS_SHOWN + suffix)
    expect(tab("#history")).to_contain_text(f"no exchange '{AS_SHOWN}'")
    expect(tab("main img, main script, [onerror]")).to_have_count(0)
    assert not re.search("[\u202e\u2069]", tab("body").inner_html())
    for width in 360, 600, 900, 1240:
        tab.page.set_viewport_size({"width": width, "height": 740})
        assert tab.overflow() == 0, f"at {width} px"
    node.delete_user(name)


def test_of_a_thousand_rows_it_shows_the_top(start_proxy, open_tab, stand_in):
    proxy = start_proxy("[metrics]\ntraffic = true\nmax_series = 2000\n", stand_in.url, flags=["--console"])
    channels = [proxy.connect(user=f"user-{at}").channel() for at in range(20)]
    for at in range(1000):
        channels[at % 20].publish("", exchange=f"exchange-{at}")
    tab = open_tab(proxy)
    expect(tab("#exchanges .more")).to_contain_text("992 more")
    expect(tab("#picture")).to_contain_text("15 more logins15 clients")

    def comes_first():
        channels[0].publish("", exchange="exchange-980")
        return tab.rows("exchanges")[0]["names"][0] == "exchange-980"

    eventually(comes_first)
    tab("#exchanges button").press("Enter")
    expect(tab("#exchanges .more")).to_contain_text("900 more")
    tab.wait_for_updates()
    expect(tab("#exchanges button")).to_be_focused()


def test_the_history_has_the_newest_first_and_a_filter(tab, proxy):
    for name in "first", "second":
        make_a_mistake(proxy.connect(properties={"connection_name": f"{name}-job"}))
    tab("#kind").select_option("channel-close")
    expect(tab("#history li")).to_contain_text(["second-job", "first-job"])
    expect(tab("#history li")).to_have_count(2)
    tab("#filter").fill("404 FIRST")
    expect(tab("#history li")).to_have_text([re.compile("first-job")])
    tab("#kind").select_option("reload")
    expect(tab("#history")).to_contain_text("No event matches")


def test_an_update_keeps_the_selection_the_focus_and_the_scroll_position(tab, proxy):
    client = proxy.connect()
    for _ in range(30):
        make_a_mistake(client)
    expect(tab("#history li:has-text('channel-close')")).to_have_count(30)
    tab("#history ol").focus()
    tab("#history ol").evaluate("it => it.scrollTop = 300")
    entry = tab("#history li").nth(8).element_handle()
    place = entry.bounding_box()
    tab("#totals .figure").first.evaluate("it => getSelection().selectAllChildren(it)")
    make_a_mistake(proxy.connect())
    expect(tab("#history li:has-text('channel-close')")).to_have_count(31)
    expect(tab("#history ol")).to_be_focused()
    assert abs(entry.bounding_box()["y"] - place["y"]) <= 1
    assert tab.page.evaluate("getSelection().toString()") == "1"
    expect(tab("#totals")).to_contain_class("held")
    tab.page.evaluate("getSelection().removeAllRanges()")
    expect(tab.total("Clients")).to_have_text("2")


def test_the_theme_follows_the_system_until_it_is_chosen(proxy, open_tab):
    tab = open_tab(proxy, color_scheme="dark")

    def is_dark():
        styles = tab("body").evaluate("it => [getComputedStyle(it).backgroundColor, getComputedStyle(it).color]")
        background, text = (sum(map(int, re.findall(r"\d+", it))) for it in styles)
        assert abs(background - text) > 500
        return background < text

    assert is_dark()
    tab.page.emulate_media(color_scheme="light")
    eventually(lambda: not is_dark())
    tab.page.get_by_role("button", name="Dark theme").click()
    assert is_dark()
    expect(tab("#state")).to_have_text("serving")
    tab.page.reload()
    eventually(is_dark)
    tab.page.get_by_role("button", name="Light theme").click()
    assert not is_dark()


def test_it_asks_for_the_token_and_keeps_it_for_the_tab(start_proxy, open_tab, token):
    secret, config = token
    tab = open_tab(start_proxy(config), width=360)
    tab.may_fail_to_load = True
    field = tab.page.get_by_label("Token")
    expect(field).to_be_focused()
    expect(tab("#refusal")).to_be_empty()
    assert tab.overflow() == 0
    for wrong in "not-the-right-token", "nicht-€-ascii":
        field.fill(wrong)
        field.press("Enter")
        expect(tab("#refusal")).to_have_text("That token is wrong.")
        expect(tab("#dashboard")).to_be_hidden()
    field.fill(f" {secret} ")
    field.press("Enter")
    expect(tab("#dashboard")).to_be_visible()
    expect(field).to_be_hidden()
    tab.page.reload()
    expect(tab("#dashboard")).to_be_visible()
    assert tab.page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [[secret], 0]
    assert not any(secret in url for url in tab.requests)


def test_it_says_when_the_proxy_is_away_and_finds_the_next_one(tab, proxy, start_proxy, queue):
    tab.may_fail_to_load = True
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [b""] * 50)
    channel.confirms()
    expect(tab.total("Published")).to_have_text("50")
    proxy.kill()
    expect(tab("#trouble")).to_contain_text("The proxy is not answering")
    expect(tab("#state")).to_have_text("unreachable")
    again = start_proxy("[console]\nenabled = true\n", http_port=proxy.http_port)
    expect(tab("#about")).to_contain_text(f"pid {again.pid}")
    expect(tab("#trouble")).to_be_empty()
    expect(tab.total("Published")).to_have_text("0")
    expect(tab(".graph.published b")).to_have_text("0")
    again.reload("")
    expect(tab("#trouble")).to_contain_text("404: the console is off")


def test_counts_that_begin_again_make_no_false_rate(tab):
    rates = tab.page.evaluate("""async () => {
        const samples = new (await import("./rates.js")).Samples();
        const real = await (await fetch("api/overview")).json(), login = {user: "u", vhost: "/"};
        const totals = {bytes: 0, returned: 0, redelivered: 0, nacked: 0, micros: 0, buckets: []};
        return [
            [1, 10, {a: 9000, b: 500}, 900],
            [1, 14, {a: 9400, b: 540}, 980],
            [1, 18, {b: 580}, 8],  // A row has expired, and the plugin was reloaded.
            [1, 22, {a: 20, b: 4}, 8],  // One row is back, and the other has begun again.
            [2, 26, {a: 99999}, 99999],  // Another process.
            [2, 1, {a: 5}, 5],  // Another with the same pid.
        ].map(([pid, seconds, counts, calls], at) => {
            const row = ([name, messages]) => ({...login, name, totals: {...totals, messages}});
            const {logins, plugins} = samples.add({
                ...real,
                uptime_ms: seconds * 1000,
                status: {...real.status, pid},
                logins: [{...login, connections: 0}],
                exchanges: Object.entries(counts).map(row),
                plugins: [{...real.plugins[0], calls}],
            }, at * 4000);
            return [logins[0].published, plugins[0].callRate];
        });
    }""")
    assert rates == [[None, None], [110, 20], [10, 2], [6, 0], [None, None], [None, None]]


def test_a_plugins_fault_and_many_upstreams(tab):
    def amend(route):
        overview = route.fetch().json()
        overview["plugins"][0] |= {"name": "faulty", "faults": 3, "last_fault": HOSTILE}
        [real] = overview["status"]["upstreams"]
        states = ["up"] * 20 + ["down"] * 4
        overview["status"]["upstreams"] = [real | {"name": f"node-{at}", "state": it} for at, it in enumerate(states)]
        route.fulfill(json=overview)

    tab.page.route("**/api/overview", amend)
    expect(tab("#plugins tr.bad")).to_contain_text(f"Last fault: {AS_SHOWN}")
    assert tab.row("plugins", "faulty")["Faults"] == "3"
    expect(tab("#picture .box.bad")).to_have_count(4)
    expect(tab("#picture")).to_contain_text("19 more upstreams")
    expect(tab(".notice strong")).to_have_text(["Upstream down"] * 3 + ["And 1 more"])
    tab.page.unroute_all(behavior="wait")


def test_notices_of_an_alarm_and_an_outage(start_proxy, open_tab, relay, queue):
    proxy = start_proxy('[limits]\nmax_hold = "1s"\n' + PATIENT, flags=["--console"])
    channel, tab = proxy.connect().channel(), open_tab(proxy)
    relay.open_links[0].inject(0, "connection.blocked", reason="low on memory")
    expect(tab.notice("Publishers blocked")).to_contain_text("1 link")
    begin_outage(proxy, relay)
    channel.publish_all(queue, [b"a", b"b"])
    expect(tab.notice("Upstream down")).to_contain_text(f"127.0.0.1:{relay.port}")
    expect(tab("#picture .box.bad")).to_contain_text("down")
    expect(tab.notice("Publishes dropped")).to_contain_text("2 since the start")


def test_notices_of_a_drain_and_a_cutover(start_proxy, open_tab, relay, make_relay, node, stand_in, vhost):
    spare = make_relay(node.port)
    config = f'upstream = ["{relay.url}", "{spare.url}"]\n[groups.green]\nupstream = "{stand_in.url}"\n'
    proxy = start_proxy(config, None, flags=["--console"])
    tab = open_tab(proxy)
    proxy.control("drain", spare.url)
    proxy.connect(vhost=vhost).channel()
    proxy.control("cutover", vhost, "--to", "green")
    expect(tab.notice("Upstream drained")).to_contain_text(f"127.0.0.1:{spare.port}")
    expect(tab.notice("Cutover done")).to_contain_text(f"{vhost} from default to green")
    expect(tab.notice("Cutover done")).to_contain_text("No route says so yet")


def test_a_notice_of_the_process_that_is_being_replaced(start_proxy, open_tab, relay):
    flags = ["--console", "--reuse-port"]
    old = start_proxy('[shutdown]\nclient_close_timeout = "5m"\ntimeout = "5m"\n', flags=flags)
    old.connect().channel()
    new = Proxy(old.folder, relay.url, flags=flags, port=old.port, http_port=old.http_port)
    try:
        eventually(lambda: new.json("status")["pid"] == new.pid)
        old.signal(signal.SIGTERM)
        tab = open_tab(new)
        expect(tab.notice("Old process")).to_contain_text(re.compile(f"Pid {old.pid}, .* draining with 1 client"))
        tab.page.close()
    finally:
        new.finish()
