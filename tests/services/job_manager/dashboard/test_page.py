"""The page in Chromium, against a real cluster."""

import http.server
import re
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.services.job_manager.dashboard.visiting import call, card, copy_scripts, sign_in, tile
from tests.support.cluster import running, succeeded, until

pytestmark = pytest.mark.slow

HTML = """<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>"'&amp;"""


def test_a_token_signs_in_until_it_is_revoked(cluster, page):
    user, token = cluster.new_user()
    name = user.whoami().name

    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown")
    sign_in(page, f" {token} ")
    expect(tile(page, "Devices in use")).to_have_text("0 of 4")
    page.reload()
    expect(page.locator("#bar")).to_contain_text(name)
    assert page.context.cookies() == []
    assert page.evaluate("localStorage.length") == 0

    cluster.admin.revoke_user(name)
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    assert page.evaluate("sessionStorage.length") == 0


def test_the_cluster_page_follows_who_holds_what_and_who_waits_why(cluster, page):
    holder, token = cluster.new_user(quota=1)
    sign_in(page, token)
    expect(card(page, "Queue")).to_contain_text("No job is waiting")

    first = cluster.submit("sleep 600", holder, name="holds-one")
    device = running(first).workers[0].device
    second = cluster.submit("sleep 600", holder, name="over-quota")
    reason = until(second, lambda status: "quota" in status.reason).reason

    expect(card(page, "Queue").get_by_role("listitem")).to_contain_text([reason])
    expect(card(page, "Running")).to_contain_text("holds-one")
    expect(card(page, "Shares")).to_contain_text(f"{holder.whoami().name}holds 1 · share 1")
    memory = card(page, "Device memory").get_by_role("group", name=device)
    expect(memory).to_contain_text(re.compile(f"4 GiB.*job {first.id}"))
    bar = page.locator(f'small[title="{device}"] + .track a[href="#/jobs/{first.id}"]')
    expect(bar).to_have_attribute("title", re.compile("holds-one"))

    page.route("**/api/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.unroute("**/api/**")
    first.cancel()
    expect(card(page, "Running")).to_contain_text("over-quota")
    expect(page.locator("#trouble")).to_be_hidden()


def test_html_in_a_name_a_log_a_command_and_a_file_stays_text(cluster, page):
    gate = cluster.workdir.parent / "gate"
    (cluster.workdir / "text").write_text(HTML)
    script = f'cp text "<b>\\"é.html"; cat text; until [ -e {gate} ]; do sleep 0.1; done; exit 1'
    job = cluster.submit(script, name=HTML, env={"NOTE": HTML})
    markup = page.locator("main img, main script")

    sign_in(page, cluster.token("admin"))
    bar = page.locator(f'.track a[href="#/jobs/{job.id}"]')
    expect(bar).to_have_attribute("title", re.compile(re.escape(HTML)))
    expect(card(page, "Running")).to_contain_text(HTML)
    assert markup.count() == 0

    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Name or id").fill("<IMG src")
    expect(page.locator("tbody a.job")).to_have_text([f"#{job.id} {HTML}"])
    page.locator("tbody a.job").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"#{job.id} {HTML}")
    for title in ("Log", "Details"):
        expect(card(page, title)).to_contain_text(HTML)

    page.get_by_role("button", name="List its files").click()
    with page.expect_download() as started:
        page.get_by_role("button", name='<b>"é.html').click()
    assert Path(started.value.path()).read_text() == HTML
    gate.touch()
    expect(card(page, "Error")).to_contain_text(HTML)
    assert (markup.count(), page.evaluate("window.hacked")) == (0, None)


def test_curves_grow_with_their_resizes_marked_and_only_for_the_owner(cluster, page):
    copy_scripts(cluster)
    (owner, token), (_, strangers_token) = cluster.new_user(), cluster.new_user()
    job = cluster.submit("python reports.py", owner)
    sign_in(page, token, f"jobs/{job.id}")

    loss = card(page, "loss")
    expect(loss.locator("path").first).to_have_attribute("d", re.compile(r"^M[^L]+(L[\d. ]+){2,}$"))
    expect(loss).to_contain_text("val_loss")
    expect(loss.locator(".resize")).to_have_text("2→1")
    expect(card(page, "<b>odd</b>")).to_contain_text("NaN")
    expect(card(page, "Time a step")).to_be_visible()
    loss.locator(".plot").hover(position={"x": 1, "y": 50})
    expect(loss.locator(".cursor")).to_have_text("step 10loss 1val_loss 2")

    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")

    page.get_by_role("button", name="Sign out").click()
    sign_in(page, strangers_token, f"jobs/{job.id}")
    expect(card(page, "Events")).to_contain_text("It is running.")
    expect(page.locator("main")).not_to_contain_text(re.compile("loss|reports.py|Pause"))
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_sweep_is_shown_side_by_side_without_its_secret(cluster, page, address):
    spec = {"displayName": "swept", "shellCommand": "exit 0", "secrets": {"KEY": "hunter2hunter2"}}
    axes = [{"name": "lr", "values": ["0.1", "0.01"]}]
    assert call(address, cluster.token("admin"), "JobService/CreateSweep", spec=spec, axes=axes).status == 200

    sign_in(page, cluster.token("admin"), "jobs?query=swept")
    page.locator("a.sweep").first.click()
    expect(page.locator("tr > :nth-child(2)")).to_have_text(["lr", "0.1", "0.01"])
    page.locator("a.job").first.click()
    expect(card(page, "Details")).to_contain_text("SecretsKEY")
    assert "hunter2" not in page.content()


def test_a_long_log_starts_at_its_end_and_goes_on_as_a_terminal_would(cluster, page):
    gate = cluster.workdir.parent / "gate"
    job = cluster.submit(
        r"seq 1000000; printf '10%%\r\033[1m50%%\033[0m \303'; "
        rf"until [ -e {gate} ]; do sleep 0.1; done; printf '\251\r\n\200done\n'"
    )
    until(job, lambda status: b"50%" in b"".join(job.logs())[-20:])
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")
    log = card(page, "Log").locator("pre")

    expect(log).to_have_text(re.compile(r"^998001\n.*\n1000000\n50% $", re.DOTALL))
    gate.touch()
    succeeded(job)
    expect(log).to_have_text(re.compile("\n1000000\n50% é\n\ufffddone\n$"))
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    received = page.evaluate(
        "performance.getEntriesByType('resource').filter(each => each.name.endsWith('ReadLog'))"
        ".reduce((sum, each) => sum + each.decodedBodySize, 0)"
    )
    assert 0 < received < 1_000_000


def test_a_page_of_another_origin_can_neither_call_nor_frame_it(cluster, browser, address):
    class Elsewhere(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    token = cluster.token("admin")
    job = cluster.submit("echo private > result")
    succeeded(job)
    html = f"""<iframe src="http://{address}/"></iframe><a href="http://{address}/">Dashboard</a>
        <form method=post action="http://{address}/download"><input name=token value="{token}">
        <input name=job value={job.id}><input name=path value=result><button>Send</button></form>"""
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Elsewhere) as server,
        browser.new_context() as context,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")

        assert not page.frames[1].url.startswith(f"http://{address}")
        outcome = page.evaluate(
            """([url, token]) => fetch(url, {method: "POST", headers: {Authorization: `Bearer ${token}`},
                body: '{"userId": "intruder"}'}).then(() => "answered", () => "refused")""",
            [f"http://{address}/api/ClusterService/CreateUser", token],
        )
        assert outcome == "refused"
        assert "intruder" not in [user.name for user in cluster.admin.users()]
        with page.expect_response("**/download") as reply:
            page.get_by_role("button").click()
        assert reply.value.status == 403

        page.wait_for_url("**/download")
        page.go_back()
        page.get_by_role("link").click()
        expect(page.get_by_label("Token")).to_be_visible()
        server.shutdown()
