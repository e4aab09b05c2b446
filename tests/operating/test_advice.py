"""`amqplug check` on what is valid and unwise."""

import pytest

from harness import free_port, run_amqplug

LOCAL = 'upstream = "amqp://localhost"\n'
PUBLIC = LOCAL + '[listen]\naddress = "0.0.0.0"\n'


def check(folder, config, *flags):
    (folder / "a.toml").write_text(config)
    return run_amqplug("check", *flags, folder / "a.toml")


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ('upstream = "amqp://rabbit.invalid"', "go to rabbit.invalid:5672 unencrypted"),
        (LOCAL + '[limits]\nbuffer_total = "1024GiB"', "limits.buffer_total is 1.0 TiB, but this container or machine"),
        (PUBLIC, "send their passwords to 0.0.0.0:5673 unencrypted"),
        (PUBLIC + 'proxy_protocol = "0.0.0.0/0"', "anyone can claim any address"),
        (PUBLIC + "[auth]\nallow_remote_guest = true", "guest can log in from other machines"),
        (PUBLIC + "[metrics]\ntraffic = true", "can read the names of users"),
        (LOCAL + "[pool]\nheartbeat = 0", "never noticed"),
        (
            LOCAL + '[[plugin]]\nname = "chaos"\nconfig.rules = [{ action = "nack", probability = 0.1 }]',
            "keep it out of production",
        ),
        (LOCAL + '[auth]\nadmit_in_outage = "1m"\n[[plugin]]\nname = "reconnect"\nenabled = false', "has no effect"),
    ],
)
def test_it_warns_and_passes(folder, config, warning):
    done = check(folder, config)
    assert done.returncode == 0 and "is ok" in done.stdout and warning in done.stderr, done.stderr


@pytest.mark.parametrize(
    "config",
    [LOCAL, 'upstream = "amqps://rabbit.invalid"', LOCAL + '[auth]\nadmit_in_outage = "1m"\n[metrics]\ntraffic = true'],
)
def test_sound_settings_get_no_warning(folder, config):
    done = check(folder, config)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("address", "has_token", "warns"), [("0.0.0.0", True, True), ("0.0.0.0", False, False), ("localhost", True, False)]
)
def test_it_warns_of_a_console_token_that_crosses_the_network(folder, address, has_token, warns):
    (folder / "token").write_text(token := "0123456789abcdef")
    console = "[console]\nenabled = true\n" + ('token_file = "token"' if has_token else "")
    done = check(folder, f'{LOCAL}[http]\naddress = "{address}"\n{console}')
    assert done.returncode == 0 and token not in done.stdout + done.stderr
    assert (f"the console's token goes to {address}:15673 unencrypted" in done.stderr) == warns, done.stderr


def test_connect_tries_each_upstream_and_says_what_is_wrong(folder, relay, proxy):
    nobody = free_port()
    assert check(folder, f'upstream = "{relay.url}"').returncode == 0 and not relay.links
    assert f"127.0.0.1:{relay.port}: a broker answers" in check(folder, f'upstream = "{relay.url}"', "--connect").stdout

    urls = [relay.url, f"amqp://127.0.0.1:{nobody}", f"amqp://127.0.0.1:{proxy.http_port}"]
    done = check(folder, f"upstream = {urls}", "--connect")
    assert done.returncode == 1 and "2 of 3 upstreams do not answer" in done.stderr
    assert f"{nobody}: Connection refused" in done.stdout and "AMQP 0-9-1 greeting" in done.stdout
