"""Chromium, and a tab that keeps watch on what the console does."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
REPORT_VIOLATIONS = "addEventListener('securitypolicyviolation', it => console.error('CSP', it.violatedDirective))"
READ_TABLE = """region => {
    const headings = [...region.querySelectorAll("thead th")].map(it => it.textContent);
    const cells = row => [...row.children].map((it, at) => [headings[at], it.textContent]);
    const names = row => [...row.querySelectorAll("th bdi")].map(it => it.textContent);
    const rows = [...region.querySelectorAll("tbody tr")];
    return rows.map(row => ({...Object.fromEntries(cells(row)), names: names(row)}));
}"""


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is not on PATH: run tests/setup"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


class Tab:
    def __init__(self, browser, proxy, width=1360, height=900, **options):
        self.origin = f"http://127.0.0.1:{proxy.http_port}"
        self.context = browser.new_context(viewport={"width": width, "height": height}, **options)
        self.context.add_init_script(REPORT_VIOLATIONS)
        self.page = self.context.new_page()
        self.requests, self.errors = [], []
        # Chromium logs each request that fails. A test that makes some fail sets this.
        self.may_fail_to_load = False
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda message: self.errors.append(message.text))

    def open(self):
        self.page.goto(f"{self.origin}/console")
        return self

    def __call__(self, selector):
        return self.page.locator(selector)

    def rows(self, table):
        """Each maps headings to text, and `names` to the names in its first cell."""
        return self(f"#{table}").evaluate(READ_TABLE)

    def row(self, table, name):
        found = [row for row in self.rows(table) if row["names"][0] == name]
        assert found, f"no {name!r} in {self.rows(table)}"
        return found[0]

    def total(self, label):
        return self(f"#totals div:has(> dt:text-is('{label}')) .figure")

    def notice(self, title):
        return self(f".notice:has(strong:text-is('{title}'))")

    def wait_for_updates(self, count=2):
        for _ in range(count):
            self.page.wait_for_event("requestfinished", lambda request: request.url.endswith("/api/events"))

    def overflow(self):
        """By how many pixels the page is wider than the window."""
        return self("html").evaluate("it => it.scrollWidth - it.clientWidth")

    def photograph(self, path, **options):
        # To hide the caret, Playwright would add a style that the page's policy forbids.
        self.page.screenshot(path=path, full_page=True, caret="initial", **options)

    def check(self):
        elsewhere = [url for url in self.requests if not url.startswith(f"{self.origin}/console")]
        assert not elsewhere, elsewhere
        excused = "Failed to load resource" if self.may_fail_to_load else ()
        errors = [error for error in self.errors if not error.startswith(excused)]
        assert not errors, errors
