import re
import time

import pytest

from harness import eventually
from harness.proxy import refused_with


@pytest.mark.only_on("4.2")
def test_an_old_application_is_found_and_outlives_the_upgrade(follow, make_broker):
    node = make_broker().start()
    node.add_vhost("shop")
    node.add_user("shop", "secret", "shop")
    reader = follow("rabbitmq-4.3")
    reader.use_broker(node.port)
    application = reader.save("application.py", "python")

    def run_application(status=0):
        return reader.execute("python", "-W", "ignore", application, status=status)

    def queues():
        return reader.rabbitmqctl(node, "list_queues")

    proxy = reader.start_proxy('"shadow"')
    assert run_application() == "cat.png\n"
    reader.check_shown(reader.run("curl"))

    reader.save("amqplug.toml", "toml", '"enforce"')
    reader.run("amqplug reload")
    assert run_application() == "cat.png\n"
    assert "thumbnails\tfalse\tfalse" in queues()

    reader.rabbitmqctl(node, "delete_queue")
    time.sleep(int(re.search(r"Wait (\d+) seconds", reader.page.text)[1]))  # A step of the page.
    assert run_application() == "cat.png\n"
    assert re.search(r"thumbnails\ttrue\tfalse\t.*x-expires", queues())

    node.config = reader.block("ini")
    node.restart()
    eventually(lambda: refused_with(proxy, user="shop", password="secret", vhost="shop") is None, "a login")
    assert run_application() == "cat.png\n"

    # Without the translation, the same application fails.
    proxy.control("plugin", "unload", "compat")
    assert "inequivalent arg 'durable'" in run_application(status=1)
    reader.rabbitmqctl(node, "delete_queue")
    assert "transient_nonexcl_queues" in run_application(status=1)
