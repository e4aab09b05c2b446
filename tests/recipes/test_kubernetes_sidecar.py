"""There is no cluster, so the test does the kubelet's part."""

import contextlib
import http.client
import json
import re
import shlex
import socket
import subprocess

import pytest

from harness import MIB, PATIENCE, ROOT, Client, eventually
from harness.manual import substitute
from harness.proxy import refused_with

# Stands for the pod's own address: a listener on localhost does not answer there.
POD = "127.0.0.2"


def documents(text):
    """Ruby is there for Bunny, and reads YAML with no further package."""
    program = "puts JSON.generate(YAML.load_stream(STDIN.read))"
    return json.loads(subprocess.check_output(["ruby", "-ryaml", "-rjson", "-e", program], input=text, text=True))


def variables(container):
    return {variable["name"]: variable["value"] for variable in container.get("env", [])}


def image_variables():
    dockerfile = (ROOT / "examples/deploy/Dockerfile").read_text().replace("\\\n", " ")
    lines = re.findall(r"^ENV (.*)", dockerfile.rpartition("\nFROM ")[2], re.MULTILINE)
    return dict(word.split("=", 1) for line in lines for word in shlex.split(line))


def passes(port, path):
    server = http.client.HTTPConnection(POD, port, timeout=PATIENCE)
    with contextlib.closing(server), contextlib.suppress(OSError):
        server.request("GET", path)
        return 200 <= server.getresponse().status < 400
    return False


def test_the_pod_starts_lives_through_an_outage_and_stops(follow, node, relay, user, queue):
    reader = follow("kubernetes-sidecar")
    deployment, config_map = documents((ROOT / "examples/deploy/kubernetes-sidecar.yaml").read_text())
    assert documents(reader.page.block("yaml")) == [deployment["spec"]["template"]["spec"]]
    assert config_map["data"] == {"amqplug.toml": reader.page.block("toml")}

    volumes = {path: reader.folder / path.strip("/") for path in ["/etc/amqplug", "/tmp"]}
    for volume in volumes.values():
        volume.mkdir(parents=True)
    reader.names |= volumes | {"amqp://rabbitmq": relay.url, "0.0.0.0": POD}
    (pod,) = documents(reader.block("yaml"))
    (sidecar,), (application,) = pod["initContainers"], pod["containers"]
    assert sidecar["restartPolicy"] == "Always"
    mounts = {mount["name"]: mount["mountPath"] for mount in sidecar["volumeMounts"]}
    sources = {mounts[volume.pop("name")]: volume for volume in pod["volumes"]}
    assert sources == {
        str(volumes["/etc/amqplug"]): {"configMap": {"name": config_map["metadata"]["name"]}},
        str(volumes["/tmp"]): {"emptyDir": {}},
    }
    reader.save("etc/amqplug/amqplug.toml", "toml")

    def probe(kind):
        return passes(**sidecar[kind]["httpGet"])

    # The sidecar starts first, even with no broker. The application starts when the startup probe has passed.
    relay.refuse()
    env = {name: substitute(value, reader.names) for name, value in image_variables().items()} | variables(sidecar)
    env |= {"LISTEN_PORT": str(reader.port), "HTTP_PORT": str(reader.http_port)}
    memory = int(sidecar["resources"]["limits"]["memory"].removesuffix("Mi")) * MIB
    proxy = reader.start_proxy_with(sidecar["args"], env, memory_cap=memory, wait=False)
    eventually(lambda: probe("startupProbe"), "the startup probe", 6 * PATIENCE)
    assert refused_with(proxy, **user) == 320
    relay.resume()
    eventually(lambda: refused_with(proxy, **user) is None, "a login")
    address = variables(application)["AMQP_HOST"], int(variables(application)["AMQP_PORT"])
    channel = Client(address, **user).channel(confirm=True)
    channel.publish_confirmed(queue, b"first")

    assert passes(sidecar["ports"][0]["containerPort"], "/metrics")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((POD, reader.port))
    kubectl, _, command = reader.block("sh").partition(" -- ")
    assert kubectl == f"kubectl exec deploy/{deployment['metadata']['name']} -c {sidecar['name']}"
    assert re.search(r"^clients +1 .*^links +[1-9]", reader.execute(*command.split()), re.MULTILINE | re.DOTALL)

    relay.refuse()
    relay.cut()
    eventually(lambda: not passes(reader.http_port, "/readyz"), "/readyz to fail")
    assert probe("livenessProbe") and "readinessProbe" not in sidecar
    relay.resume()
    channel.publish_confirmed(queue, b"after the outage")

    # The application stops first, and publishes as it does. Only then does the sidecar get SIGTERM.
    last = [b"last %d" % number for number in range(100)]
    channel.client.channel().publish_all(queue, last)
    channel.client.close()
    assert proxy.stop() == 0
    assert [message.body for message in node.take(queue, 102)] == [b"first", b"after the outage", *last]
