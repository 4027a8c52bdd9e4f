"""A real JupyterLab, and a job's stacks, in a real browser."""

import re
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import elastrain
from tests.services.job_manager.dashboard.conftest import PATIENCE_MS
from tests.services.job_manager.dashboard.visiting import card, fetch, sign_in
from tests.support.cluster import log_of, running, until
from tests.support.link import Link
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# What a page of the job's could try, given the dashboard's address.
TRIES = """async (dashboard) => {
    const reached = [];
    const attempt = async (what, action) => (await action().catch(() => false)) && reached.push(what);
    await attempt("token", async () => localStorage["elastrain-token"] ?? sessionStorage["elastrain-token"]);
    await attempt("cookie", async () => document.cookie.includes("elastrain"));
    await attempt("opener", async () => opener);
    const call = { method: "POST", credentials: "include" };
    await attempt("call", () => fetch(`${dashboard}/api/ClusterService/GetCluster`, call));
    await attempt("window", async () => {
        const opened = open(dashboard);
        await new Promise((resolve) => setTimeout(resolve, 300));
        return opened.localStorage["elastrain-token"];
    });
    return reached;
}"""


@pytest.fixture
def context(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context


def open_a_notebook(lab):
    lab.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
    await_the_kernel(lab)


def await_the_kernel(lab):
    expect(lab.locator(".jp-StatusBar-Widget, #jp-main-statusbar").first).to_contain_text("Python 3 | Idle")


def run_cell(lab, code):
    cell = lab.locator(".jp-Notebook .jp-CodeCell").nth(lab.locator(".jp-Notebook .jp-CodeCell").count() - 1)
    cell.locator(".cm-content").fill(code)
    lab.keyboard.press("Shift+Enter")
    return cell.locator(".jp-OutputArea")


def test_a_notebook_from_the_dashboard_keeps_its_kernel_and_cannot_act_as_its_user(cluster, browser, address):
    user, token = cluster.new_user()
    with ExitStack() as stack:
        context = stack.enter_context(browser.new_context(base_url=f"http://{address}"))
        context.set_default_timeout(PATIENCE_MS)
        dashboard = context.new_page()
        sign_in(dashboard, token, "jobs", stay=True)
        dashboard.get_by_role("button", name="New notebook").click()
        dashboard.get_by_label("A share of each").fill("2")
        dashboard.get_by_role("button", name="Start the notebook").click()
        with context.expect_page() as opened:
            dashboard.get_by_role("link", name="Open the notebook").click()
        lab, (status,) = opened.value, user.jobs(user=user.whoami().name)
        open_a_notebook(lab)
        cell = run_cell(lab, "import os; kept = 21; os.environ['ELASTRAIN_MEMORY_CAP_BYTES']")
        expect(cell).to_contain_text(str(2 * 2**30))
        assert lab.evaluate(TRIES, f"http://{address}") == []
        cell = run_cell(lab, "import ipykernel; ipykernel.get_connection_info(unpack=True)['transport'] * 2")
        expect(cell).to_contain_text("ipcipc")  # on a port, other jobs could read its outputs

        # Again, over a network that can drop its connections.
        url = urlsplit(user.job(status.id).notebook_url())
        lab.close()
        link = stack.enter_context(Link(url.port))
        lab = context.new_page()
        lab.goto(f"http://{link.address}{url.path}")
        lab.locator(".jp-DirListing-item", has_text="Untitled.ipynb").dblclick()
        await_the_kernel(lab)
        with lab.expect_websocket(lambda socket: "/channels" in socket.url) as again:
            link.drop()
        expect(run_cell(lab, "f'still {kept * 2}'")).to_contain_text("still 42")

        with again.value.expect_event("close"):
            cluster.admin.revoke_user(user.whoami().name)
        expect(lab.get_by_role("alert").filter(has_text="no longer is")).to_be_visible()


def test_only_its_own_ticket_opens_a_notebook(cluster):
    (alice, token), (bob, _) = cluster.new_user(), cluster.new_user()
    hers, his = alice.notebook(workdir=cluster.workdir), bob.notebook(workdir=cluster.workdir)

    def enter(job):
        url = urlsplit(job.notebook_url())
        reply = fetch(url.netloc, url.path)
        assert re.search("HttpOnly; Path=/\\d+/\\w{32}/; SameSite=Lax", reply.headers["Set-Cookie"])
        return url, reply.headers["Location"].removesuffix("lab"), reply.headers["Set-Cookie"].split(";")[0]

    (url, path, cookie), (_, _, his_cookie) = enter(hers), enter(his)

    def status_of(at=path, **headers):
        return fetch(url.netloc, f"{at}api/contents", headers={"Cookie": cookie} | headers).status

    assert status_of() == status_of(Cookie=f"{cookie}; {his_cookie}") == 200
    assert {status_of(Cookie=each) for each in ("", his_cookie, f"elastrain-notebook={token}")} == {403}
    assert status_of(f"/{hers.id}/{'0' * 32}/") == 403
    assert status_of(Origin="http://127.0.0.1:1") == status_of(**{"Sec-Fetch-Site": "same-site"}) == 403
    assert status_of(**{"Service-Worker": "script"}) == 403
    ticket = url.path.removeprefix("/enter/")
    assert fetch(url.netloc, url.path.replace(f":{hers.id}:", f":{his.id}:")).status == 403
    with pytest.raises(elastrain.PermissionDeniedError):
        cluster.client(ticket).jobs()

    admin, _ = cluster.new_user(admin=True)
    admins_cookie = enter(admin.job(hers.id))[2]
    assert status_of(Cookie=admins_cookie) == 200
    cluster.admin.set_admin(admin.whoami().name, False)
    assert status_of(Cookie=admins_cookie) == 403


def test_a_python_without_a_kernel_is_named(cluster, shared_disk):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", shared_disk / "bare"], check=True)
    assert "needs ipykernel" in cluster.cli("notebook", "--python", shared_disk / "bare", code=1).stderr


def test_an_open_tab_is_warned_and_paused_but_not_while_a_cell_runs(machine, context):
    # The warning stands for half of this time, and the page looks for it every 2 s.
    machine.up("--slots", "1", "--no-nats", "--pause-idle-after", "20s")
    link = machine.json("notebook")
    job, lab = machine.admin.job(link["id"]), context.new_page()
    # A slow machine can take longer than that to load the page.
    with subprocess.Popen(
        [machine.program, "exec", job.id, "--", "while sleep 0.5; do echo; done"],
        env=machine.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    ) as keeping:
        lab.goto(link["url"])
        open_a_notebook(lab)
        cell = run_cell(lab, "import time; time.sleep(22); open('made', 'w').write('kept' * 3)")
        keeping.terminate()
    expect(cell).to_contain_text("12")
    expect(lab.get_by_role("alert").filter(has_text="will be paused")).to_be_visible()
    expect(lab.get_by_role("alert").filter(has_text="without use")).to_be_visible()
    until(job, lambda status: status.state == "paused")

    machine.cli("attach", job.id)
    assert machine.cli("exec", job.id, "--", "cat", "made", stdin=subprocess.DEVNULL).stdout == "kept" * 3


def test_the_dashboard_shows_stacks_as_text(cluster, page):
    (cluster.workdir / "<b>.py").write_text(
        "import time\ndef stuck():\n    print('up'); time.sleep(600)\nstuck()"
    )
    job = cluster.submit(["python", "<b>.py"])
    running(job)
    wait_for(lambda: log_of(job))
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")

    page.get_by_role("button", name="Show stacks").click()

    expect(card(page, "Stacks")).to_contain_text(re.compile(r"stuck \(.*<b>\.py:3\)"))
