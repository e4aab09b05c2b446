"""Who gets an answer from the console, by plain HTTP."""

import contextlib
import http.client
import json

import pytest

from harness import PATIENCE, ROOT, eventually, run_amqplug

DATA = ["/console/api/overview", "/console/api/events"]
EVERYTHING = ["/console/", "/console/main.js", *DATA]


def ask(proxy, path, headers=None, method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.http_port, timeout=PATIENCE)) as server:
        server.request(method, path, headers=headers or {})
        response = server.getresponse()
        response.body = response.read()
        return response


def statuses(proxy, paths, headers=None, method="GET"):
    return {ask(proxy, path, headers, method).status for path in paths}


def test_it_is_off_until_a_reload_turns_it_on(start_proxy):
    proxy = start_proxy("[console]\n")
    assert statuses(proxy, ["/", "/console", *EVERYTHING]) == {404}
    assert "--console" in proxy.http("/console/")[1]
    proxy.reload("[console]\nenabled = true\n")
    eventually(lambda: statuses(proxy, EVERYTHING) == {200})
    assert [ask(proxy, path).headers["Location"] for path in ("/", "/console")] == ["console/"] * 2
    proxy.reload("[console]\nenabled = false\n")
    eventually(lambda: statuses(proxy, EVERYTHING) == {404})


def test_every_file_is_in_the_binary_and_has_the_policy(proxy):
    types = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
    for file in (ROOT / "host/console").iterdir():
        response = ask(proxy, f"/console/{file.name}")
        assert response.body == file.read_bytes(), f"the binary has another {file.name}: build it again"
        assert response.headers.get_content_type() == types[file.suffix]
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none';")
        assert response.headers["X-Content-Type-Options"] == "nosniff"


def test_the_host_header_must_be_a_known_name(start_proxy):
    proxy = start_proxy('[console]\nenabled = true\nhosts = ["Proxy.Example"]\n')
    for host in "localhost:8080", "127.0.0.1", "[::1]:15673", "proxy.example:443":
        assert statuses(proxy, EVERYTHING, {"Host": host}) == {200}, host
    for host in "other.example", "localhost.other.example", "127.0.0.1.other.example", "":
        assert statuses(proxy, EVERYTHING, {"Host": host}) == {421}, host
    assert ask(proxy, "/healthz", {"Host": "other.example"}).status == 200


def test_without_a_token_a_forwarded_request_is_refused(proxy):
    for header in {"X-Forwarded-For": "192.0.2.7"}, {"Forwarded": "for=192.0.2.7"}, {"X-Real-IP": "192.0.2.7"}:
        assert statuses(proxy, EVERYTHING, header) == {403}


def test_with_a_token_the_data_needs_it_even_on_loopback(start_proxy, token):
    secret, config = token
    proxy, right = start_proxy(config), {"Authorization": f"Bearer {secret}"}
    assert statuses(proxy, ["/console/", "/console/main.js"]) == {200}
    for wrong in None, {"Authorization": f"Bearer {secret}x"}, {"Authorization": f"Basic {secret}"}:
        assert statuses(proxy, DATA, wrong) == {401}
    assert ask(proxy, f"{DATA[0]}?token={secret}").headers["WWW-Authenticate"] == "Bearer"
    assert statuses(proxy, ["/console//api/overview", "/console/./api/overview"]) == {404}
    assert statuses(proxy, DATA, right | {"X-Forwarded-For": "192.0.2.7"}) == {200}
    assert statuses(proxy, DATA, right | {"Host": "other.example"}) == {421}
    body = ask(proxy, DATA[0], right).body.decode()
    assert json.loads(body)["status"]["pid"] == proxy.pid
    assert secret not in body + proxy.log


def test_nothing_can_be_changed_or_shared_with_another_site(proxy):
    for method in "POST", "PUT", "PATCH", "DELETE":
        assert statuses(proxy, EVERYTHING, method=method) == {405}
    for method in "GET", "OPTIONS":
        response = ask(proxy, DATA[0], {"Origin": "http://other.example"}, method)
        assert "Access-Control-Allow-Origin" not in response.headers


def test_no_path_leads_out_of_its_files(proxy):
    paths = ["../Cargo.toml", "%2e%2e/Cargo.toml", "..%2fCargo.toml", "../log", "../metrics", str(proxy.log_path)]
    assert statuses(proxy, [f"/console/{path}" for path in paths]) == {404}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        ("", "at least 16"),
        ("too-short", "at least 16"),
        ("two words that are long enough", "one word"),
        ("é" * 20, "ASCII"),
    ],
)
def test_a_bad_token_file_is_named_and_not_quoted(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "token").write_text(content)
    config = tmp_path / "amqplug.toml"
    config.write_text('upstream = "amqp://127.0.0.1"\n[console]\nenabled = true\ntoken_file = "token"\n')
    done = run_amqplug("check", "-c", config)
    assert done.returncode != 0 and "console.token_file token" in done.stderr and complaint in done.stderr
    assert not content or content not in done.stderr
