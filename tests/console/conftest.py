import pytest
from playwright.sync_api import expect

from console.browser import Tab, chromium
from harness import PATIENCE, unique

expect.set_options(timeout=PATIENCE * 1000)


# Not for the session: while Playwright runs, its thread has an event loop, and other suites start their own.
@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def proxy(relay, start_proxy):
    return start_proxy(flags=["--console"])


@pytest.fixture
def open_tab(start_proxy, browser):
    """Opens a proxy's console. A request elsewhere, a CSP violation or a line in the browser's log fails the test."""
    tabs = []

    def open_one(proxy, **options):
        tabs.append(Tab(browser, proxy, **options))
        tabs[-1].page.set_default_timeout(PATIENCE * 1000)
        return tabs[-1].open()

    yield open_one
    for tab in tabs:
        tab.context.close()
    for tab in tabs:
        tab.check()


@pytest.fixture
def tab(proxy, open_tab):
    """It has had its first answer, so the proxy is counting."""
    opened = open_tab(proxy)
    expect(opened("#state")).to_have_text("serving")
    return opened


@pytest.fixture
def token(tmp_path):
    """A token, and the configuration that requires it."""
    secret = unique("console-token")
    (tmp_path / "token").write_text(f"{secret}\n")
    return secret, f'[console]\nenabled = true\ntoken_file = "{tmp_path / "token"}"\n'
