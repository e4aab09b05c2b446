import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BINARY
from harness.proxy import environment


@pytest.fixture
def folder():
    """Short enough to hold a Unix socket."""
    made = Path(tempfile.mkdtemp(prefix="amqplug-"))
    yield made
    shutil.rmtree(made)


@pytest.fixture
def spawn(folder):
    """Starts amqplug with exactly these arguments. Default control sockets are made under `folder`."""
    with contextlib.ExitStack() as cleanup:

        def start(*arguments, env=None, **options):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder} | options
            env = environment({"TMPDIR": str(folder)} | (env or {}))
            process = cleanup.enter_context(subprocess.Popen([BINARY, *map(str, arguments)], env=env, **options))
            cleanup.callback(process.kill)
            return process

        yield start


@pytest.fixture
def passes(queue, node):
    """Requires a message to get from this client to the broker."""

    def check(client):
        client.channel(confirm=True).publish_confirmed(queue, b"through", mandatory=True)
        assert node.take(queue, 1)[0].body == b"through"
        return client

    return check
