import pytest
from playwright.sync_api import expect, sync_playwright

from tests.services.job_manager.dashboard.visiting import CHROMIUM_FLAGS, dashboard_address
from tests.support.tools import require

PATIENCE_MS = 60_000


@pytest.fixture
def address(cluster):
    return dashboard_address(cluster)


# Not for the session: while Playwright runs, no other test in this process can start an event loop.
@pytest.fixture(scope="module")
def browser():
    chromium = require("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, address):
    """Fails the test if the page throws, breaks its security policy, or asks another host for anything."""
    faults = []

    def check_host(request):
        if not request.url.startswith(f"http://{address}/"):
            faults.append(request.url)

    with browser.new_context(base_url=f"http://{address}") as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", check_host)
        yield page
        # Or a route that is under way would raise in the next test.
        page.unroute_all(behavior="ignoreErrors")
    assert faults == []
