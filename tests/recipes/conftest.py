"""Each test follows one page of docs/recipes, and fails if it leaves out one of the page's code blocks."""

import contextlib

import pytest

from recipes.reader import Reader


@pytest.fixture
def follow(request, start_proxy, tmp_path):
    """Gives a reader of the named page."""
    with contextlib.ExitStack() as cleanup:

        def make(name):
            request.node.reader = Reader(name, tmp_path, start_proxy, cleanup)
            return request.node.reader

        yield make


@pytest.fixture
def shop(node, user, vhost):
    """A login with a vhost of its own, so that a page's queues can keep their names."""
    node.permit(user["user"], vhost)
    return user | {"vhost": vhost}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if reader := getattr(item, "reader", None):
        assert not reader.page.unread, f"the test left out blocks of {reader.page.path}"
    return result
