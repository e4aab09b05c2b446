"""At a vhost's connection limit the broker's refusal says nothing about a user's access."""

import pytest

from harness import ConnectionClosed, eventually
from harness.outage import is_undisturbed, round_trip

RECHECK = '[auth]\nrecheck_after = "200ms"\n[pool]\nidle_timeout = "10m"\n'


@pytest.fixture
def login(node, user, vhost):
    node.permit(user["user"], vhost)
    node.limit_connections(vhost, 1)
    return user | {"vhost": vhost}


def is_refused(proxy, login):
    try:
        proxy.connect(**login).close()
    except ConnectionClosed as closed:
        assert closed.code == 530
        return True
    return False


@pytest.mark.parametrize("link", ["idle", "in use"])
def test_access_that_was_revoked_is_refused(start_proxy, node, login, link):
    proxy = start_proxy(RECHECK, workers=1)
    round_trip(earlier := proxy.connect(**login).channel())
    if link == "idle":
        earlier.client.close()
    node.revoke(login["user"], login["vhost"])
    eventually(lambda: is_refused(proxy, login))
    assert all(is_refused(proxy, login) for _ in range(3))


def test_an_idle_link_makes_room_to_check_a_login(start_proxy, relay, login):
    proxy = start_proxy(RECHECK, workers=1)

    def visit():
        with proxy.connect(**login) as client:
            round_trip(client.channel())
        return len(relay.received("connection.open-ok")) >= 3

    eventually(visit, "two more checks")


def test_a_link_in_use_is_not_given_up_for_that(start_proxy, login):
    proxy = start_proxy(RECHECK, workers=1)
    round_trip(earlier := proxy.connect(**login).channel())
    eventually(lambda: is_refused(proxy, login))
    assert is_undisturbed(earlier) and proxy.metric("amqplug_links_lost_total") == 0
