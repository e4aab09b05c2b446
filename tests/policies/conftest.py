import subprocess

import pytest


@pytest.fixture
def start_policy(start_proxy):
    """A proxy with one bundled policy. `config` is the body of its config table."""
    return lambda name, config, **options: start_proxy(
        f'[[plugin]]\nname = "{name}"\n[plugin.config]\n{config}\n', **options
    )


@pytest.fixture(scope="session")
def bcrypt_line():
    """A line of a password file, as htpasswd writes it."""

    def make(user, password, cost=4):
        command = ["htpasswd", "-nbBC", str(cost), user, password]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() + "\n"

    return make
