"""Pins, and plugins from a web server or a real registry."""

import base64
import hashlib
import json
import shutil
import subprocess
import urllib.request

import pytest

from harness import eventually, free_port, run_amqplug, web
from harness.certificates import Authority
from harness.puppet import FIXTURE, chain, guest, script, table
from harness.support import is_listening


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture(scope="module")
def wasm():
    return guest().read_bytes()


@pytest.fixture
def registry(tmp_path):
    port = free_port()
    settings = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": f"{tmp_path}/blobs"}}}
    (tmp_path / "registry.yml").write_text(json.dumps(settings | {"http": {"addr": f"127.0.0.1:{port}"}}))
    with (tmp_path / "registry.log").open("w") as log:
        process = subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yml"], stdout=log, stderr=log)
    try:
        eventually(lambda: is_listening(port), "the registry to listen")
        yield process, f"127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def push(address, repository, tag, wasm):
    def send(method, url, body=b"", kind="application/octet-stream"):
        request = urllib.request.Request(url, body, {"content-type": kind}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.headers

    def blob(content, kind):
        place = send("POST", f"http://{address}/v2/{repository}/blobs/uploads/")["location"]
        send("PUT", f"{place}&digest=sha256:{sha256(content)}", content)
        return {"mediaType": kind, "digest": f"sha256:{sha256(content)}", "size": len(content)}

    kind = "application/vnd.oci.image.manifest.v1+json"
    parts = {"config": blob(b"{}", "application/vnd.wasm.config.v0+json"), "layers": [blob(wasm, "application/wasm")]}
    manifest = json.dumps({"schemaVersion": 2, "mediaType": kind} | parts).encode()
    send("PUT", f"http://{address}/v2/{repository}/manifests/{tag}", manifest, kind)


@pytest.fixture
def check(tmp_path):
    def run(address, pin, *flags, **env):
        arguments = ["plugin", "check", address, "--sha256", pin, "--config", json.dumps(script()), *flags]
        return run_amqplug(*arguments, env={"CACHE_DIRECTORY": str(tmp_path)} | env)

    return run


def test_a_pin_refuses_another_file(start_proxy, tmp_path, wasm):
    path = tmp_path / "puppet.wasm"
    path.write_bytes(wasm)
    proxy = start_proxy(table(script(), path=path, sha256=sha256(wasm).upper()))
    path.write_bytes(FIXTURE.read_bytes())
    assert f"not the pinned {sha256(wasm)}" in proxy.control("reload", check=False).stderr
    assert chain(proxy)["puppet"]["sha256"] == sha256(wasm)


def test_a_restart_does_not_need_the_registry(start_proxy, registry, check, tmp_path, wasm):
    process, address = registry
    push(address, "team/puppet", "1.0", wasm)
    source, env = f"oci://{address}/team/puppet:1.0", {"CACHE_DIRECTORY": str(tmp_path)}
    assert "no layer has the pinned SHA-256" in check(source, "0" * 64).stderr
    assert "404" in check(source.replace("1.0", "2.0"), sha256(wasm)).stderr

    proxy = start_proxy(env=env)
    load = ["plugin", "load", source, "--config", json.dumps(script())]
    assert "needs sha256" in proxy.control(*load, check=False).stderr
    proxy.control(*load, "--sha256", sha256(wasm))
    process.kill()
    restarted = start_proxy(table(script(), path=source, sha256=sha256(wasm)), env=env)
    assert chain(restarted)["puppet"]["source"] == source


def test_https_is_verified_and_pinned_and_its_query_stays_secret(check, tmp_path, wasm):
    authority = Authority(tmp_path)
    trusting = {"SSL_CERT_FILE": str(authority.cert)}
    with web.serve(lambda _: (200, {}, wasm), authority.issue()) as site:
        address = f"{site.url}/puppet.wasm?signature=s3cret"
        runs = [
            check(address, sha256(wasm)),
            check(address, "0" * 64, **trusting),
            check(address, sha256(wasm), **trusting),
        ]
    assert "certificate" in runs[0].stderr and "not the pinned" in runs[1].stderr and runs[2].returncode == 0
    assert not any("s3cret" in done.stdout + done.stderr for done in runs)


def test_a_registrys_token_is_fetched_with_the_credentials_and_sent_nowhere_else(check, tmp_path, wasm):
    authority, login = Authority(tmp_path), "Basic " + base64.b64encode(b"me:s3cret").decode()

    def answer(request):
        given = request.headers.get("authorization")
        if request.path.startswith("/token?service=s"):
            return (200, {}, b'{"token": "t"}') if given == login else (401, {}, b"")
        if given != "Bearer t":
            return 401, {"www-authenticate": f'Bearer realm="{site.url}/token",service="s"'}, b""
        if "/manifests/" in request.path:
            return 200, {}, json.dumps({"layers": [{"digest": f"sha256:{sha256(wasm)}"}]}).encode()
        return 307, {"location": f"{storage.url}/blob"}, b""

    with (
        web.serve(lambda _: (200, {}, wasm), authority.issue()) as storage,
        web.serve(answer, authority.issue()) as site,
    ):
        address, env = site.url.replace("https", "oci") + "/puppet", {"SSL_CERT_FILE": str(authority.cert)}
        assert "may need `credentials`" in check(address, sha256(wasm), **env).stderr
        done = check(address, sha256(wasm), "--credentials", 'env = "LOGIN"', LOGIN="me:s3cret", **env)
    assert done.returncode == 0, done.stderr
    assert ["authorization" in request.headers for request in storage.requests] == [False]


def test_a_host_that_a_redirect_leads_to_cannot_ask_for_the_credentials(check, tmp_path, wasm):
    authority = Authority(tmp_path)

    def challenge(_):
        return 401, {"www-authenticate": f'Bearer realm="{storage.url}/token"'}, b""

    with (
        web.serve(challenge, authority.issue()) as storage,
        web.serve(lambda _: (302, {"location": f"{storage.url}/blob"}, b""), authority.issue()) as site,
    ):
        env = {"SSL_CERT_FILE": str(authority.cert), "LOGIN": "me:s3cret"}
        done = check(f"{site.url}/puppet.wasm", sha256(wasm), "--credentials", 'env = "LOGIN"', **env)
    assert "401" in done.stderr and ["authorization" in request.headers for request in storage.requests] == [False]


def test_a_reload_needs_neither_the_registry_nor_the_cache(start_proxy, registry, tmp_path, wasm):
    process, address = registry
    push(address, "puppet", "1", wasm)
    config = table(script(), path=f"oci://{address}/puppet:1", sha256=sha256(wasm))
    proxy = start_proxy(config, env={"CACHE_DIRECTORY": str(tmp_path)})
    process.kill()
    shutil.rmtree(tmp_path / "amqplug")
    proxy.config_path.write_text(config + 'on_error = "skip"\n')
    proxy.control("reload")
    assert chain(proxy)["puppet"]["on_error"] == "skip" and chain(proxy)["puppet"]["pinned"]


def test_a_configured_pin_holds_however_the_path_is_spelt(start_proxy, tmp_path, wasm):
    path, link = tmp_path / "puppet.wasm", tmp_path / "link.wasm"
    path.write_bytes(wasm)
    link.symlink_to(path)
    proxy = start_proxy(table(script(), path=path, sha256=sha256(wasm)))
    path.write_bytes(FIXTURE.read_bytes())
    assert "not the pinned" in proxy.control("plugin", "load", link, "--name", "puppet", check=False).stderr
