import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import PATIENCE, eventually, free_port
from harness.support import is_listening

REQUESTS, CHILDREN = 200, 4
POOL = """
[global]
error_log = {folder}/php-fpm.log
[shop]
listen = 127.0.0.1:{port}
pm = static
pm.max_children = {children}
env[AMQP_USER] = {user}
env[AMQP_PASSWORD] = {password}
php_admin_flag[display_errors] = on
"""


def start_php_fpm(reader, login):
    """Gives a function that makes a request, and returns the response's body."""
    programs = sorted(Path("/usr/sbin").glob("php-fpm*"))
    assert programs, "php-fpm is not installed: run tests/setup"
    script, port, config = reader.save("order.php", "php"), free_port(), reader.folder / "php-fpm.conf"
    config.write_text(POOL.format(folder=reader.folder, port=port, children=CHILDREN, **login))
    as_root = ["--allow-to-run-as-root"] * (os.geteuid() == 0)
    process, log = reader.spawn(programs[-1], "--nodaemonize", "--fpm-config", config, *as_root)
    eventually(lambda: is_listening(port) or process.poll() is not None, "php-fpm to listen")
    assert process.poll() is None, log.read_text()

    def request(order):
        variables = {"SCRIPT_FILENAME": script, "REQUEST_METHOD": "GET", "QUERY_STRING": f"order={order}"}
        command = ["/usr/bin/cgi-fcgi", "-bind", "-connect", f"127.0.0.1:{port}"]
        response = subprocess.check_output(command, env=variables, input="", text=True, timeout=PATIENCE)
        return response.partition("\n\n")[2]

    return request


def test_many_requests_use_few_connections_and_outlast_an_outage(follow, node, relay, user, queue):
    reader = follow("php-fpm")
    reader.use_broker(relay.port)
    reader.names |= {"vendor/autoload.php": "PhpAmqpLib/autoload.php", "orders": queue}
    proxy = reader.start_proxy()
    request = start_php_fpm(reader, user)

    with ThreadPoolExecutor(CHILDREN) as browsers:
        assert set(browsers.map(request, range(REQUESTS))) == {"queued"}
    assert sorted(int(message.body) for message in node.take(queue, REQUESTS)) == list(range(REQUESTS))
    shown = reader.run("curl")
    reader.check_shown(shown)
    assert f"amqplug_clients_accepted_total {REQUESTS}\n" in shown
    assert 1 <= len(relay.sent("connection.open")) <= 3 * CHILDREN

    with (reader.folder / "amqplug.toml").open("a") as file:
        file.write(reader.block("toml", "[auth]"))
    reader.run("amqplug reload")
    assert request("once") == "queued"
    assert node.take(queue, 1)[0].body == b"once"
    relay.refuse()
    relay.cut()
    proxy.wait_for_metric("amqplug_links", 0)
    for order in range(10):
        assert request(order) == "queued"
    relay.resume()
    assert [int(message.body) for message in node.take(queue, 10)] == list(range(10))
    assert node.count(queue) == 0
