"""In this suite, a test that uses `proxy` runs with one worker and with two."""

import pytest


class Bystanders(list):
    def check(self):
        for bystander in self:
            bystander.check()


@pytest.fixture(params=[1, 2], ids=["1 worker", "2 workers"])
def workers(request):
    return request.param


@pytest.fixture
def proxy(relay, start_proxy, workers):
    return start_proxy(workers=workers)


@pytest.fixture
def make_bystanders(workers, make_bystander):
    """Enough of them that each worker has one."""
    return lambda proxy: Bystanders(make_bystander(proxy) for _ in range(2 * workers - 1))


@pytest.fixture
def bystanders(proxy, make_bystanders):
    return make_bystanders(proxy)
