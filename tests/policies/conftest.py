import pytest


@pytest.fixture
def start_policy(start_proxy):
    """A proxy with one bundled policy. `config` is the body of its config table."""
    return lambda name, config, **options: start_proxy(
        f'[[plugin]]\nname = "{name}"\n[plugin.config]\n{config}\n', **options
    )
