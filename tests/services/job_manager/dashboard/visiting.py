"""Ways to reach the dashboard: plain HTTP, and a browser."""

import http.client
import json
import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

PHONE = {"width": 360, "height": 740}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def dashboard_address(cluster):
    return f"127.0.0.1:{cluster.admin._session.describe_cluster().dashboard_port}"


def copy_scripts(cluster):
    shutil.copytree(Path(__file__).parent / "scripts", cluster.workdir, dirs_exist_ok=True)


def fetch(address, path, body=None, headers=None, tls=None):
    if tls:
        connection = http.client.HTTPSConnection(address, timeout=60, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=60)
    with closing(connection):
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def call(address, token, method, headers=None, **request):
    headers = {"Authorization": f"Bearer {token}", **(headers or {})}
    return fetch(address, f"/api/{method}", json.dumps(request), headers)


def sign_in(page, token, view="", stay=False):
    page.goto(f"/#/{view}")
    page.get_by_label("Token").fill(token)
    page.get_by_label("Stay signed in").set_checked(stay)
    page.get_by_role("button", name="Sign in").click()


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def tile(page, label):
    return page.get_by_role("group", name=label, exact=True).locator("strong")


def on_a_phone(page):
    page.set_viewport_size(PHONE)


def assert_fits_a_phone(page):
    """Nothing pushes the page sideways, and whatever can be tapped is as large as a fingertip."""
    too_small = page.evaluate(
        """() => [...document.querySelectorAll("button, select, a:not(.track a), input:not([type=checkbox])")]
            .map((each) => [each.outerHTML, each.getBoundingClientRect()])
            .filter(([, box]) => box.width && Math.min(box.width, box.height) < 44)
            .map(([html]) => html)"""
    )
    assert (page.evaluate("document.documentElement.scrollWidth"), too_small) == (PHONE["width"], [])
