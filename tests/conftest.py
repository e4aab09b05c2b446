"""Options and fixtures for every suite."""

import contextlib
import hashlib
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, Broker, Bystander, Client, Proxy, Relay, unique
from harness.broker import VERSIONS
from harness.kept import kept_broker
from harness.stand_in import StandIn

# What these suites test depends on how the broker behaves, so tests/run runs them on every version.
BROKER_SENSITIVE = {"pooling", "isolation", "recovery", "clients"}


def pytest_addoption(parser):
    parser.addoption("--rabbitmq", choices=list(VERSIONS), default="3.10", help="the broker's version")
    parser.addoption("--keep-broker", action="store_true", help="leave brokers running, and reuse those that are")
    parser.addoption("--workers", type=int, default=1, help="for each proxy whose test does not choose")


def pytest_configure():
    # Some tests open thousands of sockets.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in list(items):
        only_on = item.get_closest_marker("only_on")
        if only_on or item.path.parent.name in BROKER_SENSITIVE:
            item.add_marker(pytest.mark.both_brokers)
        if only_on and config.getoption("--rabbitmq") not in only_on.args:
            items.remove(item)
            config.hook.pytest_deselected(items=[item])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when != "teardown":
        for proxy in getattr(item, "proxies", []):
            report.sections.append((f"log of the proxy on port {proxy.port}", proxy.log[-4000:]))
    return report


@contextlib.contextmanager
def short_folder():
    """pytest's own temporary paths are too long for a Unix socket."""
    folder = Path(tempfile.mkdtemp(prefix="amqplug-"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def rabbitmq_version(pytestconfig):
    return pytestconfig.getoption("--rabbitmq")


def session_broker(config, name, version=None):
    version = version or config.getoption("--rabbitmq")
    if config.getoption("--keep-broker"):
        yield kept_broker(version, name)
        return
    with short_folder() as folder:
        node = Broker(version, folder)
        try:
            yield node.start()
        finally:
            node.destroy()


@pytest.fixture(scope="session")
def broker(pytestconfig):
    """Shared with other tests that run at the same time: use unique names, and never stop or block it."""
    yield from session_broker(pytestconfig, "shared")


@pytest.fixture(scope="session")
def other_broker(pytestconfig, rabbitmq_version):
    """Like `broker`, but of the other version."""
    yield from session_broker(pytestconfig, "shared", next(it for it in VERSIONS if it != rabbitmq_version))


@pytest.fixture(scope="session")
def reserved_broker(pytestconfig):
    checkout = hashlib.sha256(bytes(ROOT)).hexdigest()[:8]
    yield from session_broker(pytestconfig, f"{checkout}-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}")


@pytest.fixture
def own_broker(reserved_broker):
    """No other test uses it meanwhile: stop it, kill it, raise an alarm."""
    reserved_broker.repair()
    return reserved_broker


@pytest.fixture
def node(request):
    """The broker behind `relay`, `proxy` and `make_queue`: `own_broker` if the test uses that, else `broker`."""
    return request.getfixturevalue("own_broker" if "own_broker" in request.fixturenames else "broker")


@pytest.fixture(scope="module")
def make_broker(rabbitmq_version):
    """Makes nodes with their own rabbitmq.conf lines, not yet started. They end with the module."""
    with contextlib.ExitStack() as cleanup:

        def make(config="", cluster_with=None):
            made = Broker(rabbitmq_version, cleanup.enter_context(short_folder()), config, cluster_with)
            cleanup.callback(made.destroy)
            return made

        yield make


@pytest.fixture
def make_relay():
    """Makes relays to a broker's port. An illegal frame on any of them fails the test."""
    relays = []

    def make(port):
        relays.append(Relay(port))
        return relays[-1]

    yield make
    for relay in relays:
        relay.close()
    assert [violation for relay in relays for violation in relay.violations] == []


@pytest.fixture
def relay(make_relay, node):
    return make_relay(node.port)


@pytest.fixture
def stand_in():
    with contextlib.closing(StandIn()) as made:
        yield made


@pytest.fixture
def start_proxy(request):
    """Starts proxies, by default in front of `relay`. A panic or an unasked exit fails the test."""
    request.node.proxies = []
    with contextlib.ExitStack() as cleanup:

        def start(config="", upstream=..., **options):
            if upstream is ...:
                upstream = request.getfixturevalue("relay").url
            options.setdefault("workers", request.config.getoption("--workers"))
            started = Proxy(cleanup.enter_context(short_folder()), upstream, config, **options)
            cleanup.callback(started.finish)
            request.node.proxies.append(started)
            return started

        yield start


@pytest.fixture
def proxy(relay, start_proxy):
    return start_proxy()


@pytest.fixture
def make_queue(node):
    """Declares durable queues straight at the broker, and deletes them afterwards."""
    names = []

    def make(kind="classic", arguments=None):
        typed = {} if kind == "classic" else {"x-queue-type": kind}
        with node.connect() as client:
            names.append(client.channel().declare(unique("queue"), durable=True, arguments=typed | (arguments or {})))
        return names[-1]

    yield make
    if names:
        with contextlib.suppress(ConnectionRefusedError), node.connect() as client:
            channel = client.channel()
            for name in names:
                channel.call("queue.delete", queue=name)


@pytest.fixture
def queue(make_queue):
    return make_queue()


@pytest.fixture
def user(node):
    """A new user's login, to pass as `connect(**user)`."""
    login = {"user": unique("user"), "password": unique("secret")}
    node.add_user(login["user"], login["password"])
    return login


@pytest.fixture
def vhost(node):
    """A new vhost that guest may use, deleted afterwards."""
    name = unique("vhost")
    node.add_vhost(name)
    yield name
    node.delete_vhost(name)


@pytest.fixture
def make_bystander(relay, make_queue):
    return lambda proxy, **login: Bystander(proxy, relay, make_queue(), **login)


@pytest.fixture
def bystander(proxy, make_bystander):
    return make_bystander(proxy)


@pytest.fixture(autouse=True)
def close_clients():
    earlier = set(Client.instances)
    yield
    for client in set(Client.instances) - earlier:
        client.crash()
