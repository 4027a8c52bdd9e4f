"""When something goes wrong, the page stays, says so, and goes on when it can."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.services.job_manager.dashboard.visiting import assert_fits_a_phone, card, on_a_phone, sign_in
from tests.support.cluster import succeeded

pytestmark = pytest.mark.slow


def ended_job(cluster):
    user, token = cluster.new_user()
    job = cluster.submit("echo private | tee result", user)
    succeeded(job)
    return job, user.whoami().name, token


def test_outputs_outlast_an_outage_and_say_why_they_are_gone(cluster, page):
    job, name, token = ended_job(cluster)
    page.route("**/GetOutputs", lambda route: route.abort(), times=1)
    sign_in(page, token, f"jobs/{job.id}")
    file, dialog = page.get_by_role("button", name="result"), page.get_by_role("dialog")
    expect(file).to_be_visible()

    page.context.set_offline(True)
    file.click()
    expect(dialog).to_contain_text("does not answer")
    expect(page.locator("#trouble")).to_be_visible()
    page.context.set_offline(False)
    dialog.get_by_role("button", name="Back").click()
    with page.expect_download() as started:
        file.click()
    assert Path(started.value.path()).read_text() == "private\n"
    expect(page.locator("#trouble")).to_be_hidden()

    page.route("**/GetJob", lambda route: route.abort())  # so that the click comes before the page knows
    expect(page.locator("#trouble")).to_be_visible()  # and so no earlier call is still under way
    job.clean()
    file.click()
    expect(dialog).to_contain_text("deleted")
    page.unroute("**/GetJob")
    dialog.get_by_role("button", name="Back").click()
    expect(card(page, "Log and outputs")).to_contain_text(name)
    expect(page.locator("#trouble")).to_be_hidden()


@pytest.mark.parametrize("clicks", [False, True])
def test_an_ended_jobs_page_asks_for_a_token_once_it_is_revoked(cluster, page, clicks):
    job, name, token = ended_job(cluster)
    sign_in(page, token, f"jobs/{job.id}")
    expect(file := page.get_by_role("button", name="result")).to_be_visible()
    held = file.element_handle()  # a call that is under way can make the page sign out before the click
    if clicks:
        page.route("**/api/**", lambda route: route.abort())

    cluster.admin.revoke_user(name)
    if clicks:
        held.evaluate("button => button.click()")

    expect(page.locator(".login")).to_contain_text("revoked")


def test_a_tab_follows_another_user_who_signs_in_from_a_second_one(cluster, page):
    (job, name, token), (stranger, strangers_token) = ended_job(cluster), cluster.new_user()
    sign_in(page, token, f"jobs/{job.id}", stay=True)
    expect(card(page, "Log")).to_contain_text("private")

    second = page.context.new_page()
    second.goto("/#/")  # or signing in would change the address, and so replace its form
    second.get_by_role("button", name="Sign out").click()
    sign_in(second, strangers_token, stay=True)

    expect(page.locator("#bar")).to_contain_text(stranger.whoami().name)
    expect(page.locator("main")).to_contain_text(f"are for {name} and admins")
    expect(page.locator("main")).not_to_contain_text("| tee")


def test_the_exception_of_a_long_traceback_is_in_view(cluster, page):
    (cluster.workdir / "deep.py").write_text(
        "def down(depth): up(depth)\n"
        "def up(depth): down(depth - 1) if depth else fail()\n"
        "def fail(): raise ValueError('the cause' + '\\n  a detail' * 15)\n"
        "down(30)\n"
    )
    job = cluster.submit("python deep.py")
    job.wait(120)
    on_a_phone(page)
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")

    card(page, "Error").scroll_into_view_if_needed()
    expect(card(page, "Error").get_by_text("ValueError: the cause")).to_be_in_viewport(ratio=1)
    assert card(page, "Error").locator("pre").evaluate("each => each.scrollTop") > 0
    assert_fits_a_phone(page)


def test_each_run_has_its_own_log_and_files(cluster, page):
    script = 'id=$(date +%N); echo "run $id"; echo $id > "$id.txt"; exit 1'
    job = cluster.submit(script, retries=1)
    job.wait(120)
    first, second = (line[4:] for line in b"".join(job.logs()).decode().splitlines() if line[:4] == "run ")
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")

    for label, own in [("Run 2, the latest", second), ("Run 1", first)]:
        page.get_by_role("combobox", name="Run").select_option(label=label)
        expect(card(page, "Log").locator("pre")).to_have_text(f"run {own}")
        expect(files := card(page, "Outputs").get_by_role("button")).to_have_text([f"{own}.txt"])
        with page.expect_download() as started:
            files.click()
        assert Path(started.value.path()).read_text() == f"{own}\n"
