"""The page's buttons do what they say, once, and drop no work unasked."""

import re

import pytest
from playwright.sync_api import expect

from tests.services.job_manager.dashboard.visiting import (
    assert_fits_a_phone,
    card,
    copy_scripts,
    on_a_phone,
    sign_in,
    tile,
)
from tests.support.cluster import running, until
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def test_a_double_click_pauses_once_and_a_resumed_job_waits_anew(cluster, page):
    user, token = cluster.new_user(quota=1)
    running(cluster.submit("sleep 600", user))
    job = cluster.submit("sleep 600", user)
    sent = []
    page.on("request", lambda request: sent.extend(re.findall("/(Pause|Resume)Job", request.url)))
    sign_in(page, token, f"jobs/{job.id}")

    button(page, "Pause").dblclick(delay=120)
    expect(button(page, "Resume")).to_be_enabled()
    expect(button(page, "Resume")).to_be_focused()
    assert (sent, job.status().state) == (["Pause"], "paused")

    an_hour_ago = page.evaluate("new Date(Date.now() - 3.7e6).toISOString()")

    def submitted_long_ago(route):
        route.fulfill(json=route.fetch().json() | {"createTime": an_hour_ago})

    page.route("**/GetJob", submitted_long_ago)
    page.keyboard.press("Enter")
    expect(tile(page, "Has waited")).to_have_text(re.compile(r"^\d+ s$"))


def test_a_queued_job_shows_its_place(cluster, page):
    running(cluster.submit("sleep 600", workers=4, resize="restart"), workers=4)
    jobs = [cluster.submit("sleep 600", workers=4, resize="restart") for _ in range(2)]
    on_a_phone(page)
    sign_in(page, cluster.token("admin"), f"jobs/{jobs[1].id}")
    expect(tile(page, "Place in the queue")).to_have_text("2")

    page.get_by_role("link", name="Cluster").click()
    expect(page.get_by_role("group", name="Queued")).to_contain_text(re.compile(r"oldest: \d"))
    expect(card(page, "Queue")).to_contain_text(re.compile(r"has waited \d"))
    assert_fits_a_phone(page)


def test_a_job_that_cannot_resume_is_frozen_and_is_told_when_it_goes_on(cluster, page):
    job = cluster.submit("sleep 600")
    pid = running(job).workers[0].pid
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")

    button(page, "Pause").click()
    expect(page.locator(".heading .badge")).to_have_text("paused, frozen")
    running(holder := cluster.submit("sleep 600", gpus=4, time_limit="1h"))
    button(page, "Resume").click()
    expect(page.get_by_role("group", name="Place in the queue")).to_contain_text("should start at")
    holder.cancel()
    assert running(job).workers[0].pid == pid


def test_a_pause_that_would_lose_work_needs_a_confirmation(cluster, page):
    """Any job on a slot can be frozen, so the page gets the answers for one that cannot."""
    refusal = {"error": {"code": "FAILED_PRECONDITION", "message": "It was not paused."}}
    page.route(
        "**/PauseJob",
        lambda route: (
            route.fallback()
            if "force" in route.request.post_data
            else route.fulfill(status=400, json=refusal)
        ),
    )
    page.route("**/GetJob", lambda route: route.fulfill(json=route.fetch().json() | {"pauseLosesWork": True}))
    job = cluster.submit("sleep 600")
    pid = running(job).workers[0].pid
    on_a_phone(page)
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")
    dialog = page.get_by_role("dialog")

    button(page, "Pause").dblclick(delay=120)
    expect(dialog).to_contain_text("from the top")
    assert_fits_a_phone(page)
    button(dialog, "Back").click()
    expect(button(page, "Pause")).to_be_focused()
    assert job.status().workers[0].pid == pid

    button(page, "Pause").click()
    button(dialog, "Pause and lose work").click()
    expect(dialog).to_be_hidden()  # a routed call goes on only while the test is inside Playwright
    until(job, lambda status: status.state == "paused")
    button(page, "Resume").click()
    assert running(job).workers[0].pid != pid


def test_a_job_that_cannot_save_runs_on_until_its_owner_gives_the_work_up(cluster, page):
    copy_scripts(cluster)
    job = cluster.submit("python cannot_save.py")
    until(job, lambda status: status.step)
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")

    button(page, "Pause").click()
    expect(page.get_by_role("status")).to_have_text([re.compile("could not be saved: The disk is full")])
    assert job.status().state == "running"

    button(page, "Pause").click()
    page.get_by_label("Stop it anyway").check()
    button(page, "Pause the job").click()
    expect(page.locator(".heading .badge")).to_have_text("paused")


def test_a_held_job_shows_the_cause_and_resumes_inexactly_only_when_told_to(cluster, page):
    copy_scripts(cluster)
    job = cluster.submit("python holds.py")
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")
    expect(page.get_by_role("status")).to_contain_text(re.compile("holds it paused.*NumPy has changed"))

    button(page, "Resume").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("NumPy has changed")
    expect(dialog.get_by_label("Resume inexactly")).not_to_be_checked()
    dialog.get_by_label("Resume inexactly").check()
    button(dialog, "Resume the job").click()

    expect(page.get_by_role("status")).to_contain_text("From step 40 on, it may differ")


def test_a_job_that_ran_out_of_time_is_given_more(cluster, page):
    job = cluster.submit("sleep 600", time_limit="1s", resumable=True)
    assert job.wait(120).state == "failed"
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")

    button(page, "Resume").click()
    page.get_by_label("New time limit").fill("1.5")
    button(page, "Resume the job").click()

    expect(page.locator(".heading .badge")).to_have_text("running")
    expect(card(page, "Details")).to_contain_text("1 h 30 min")


def test_a_resize_is_told_the_real_limits_and_a_cancel_ends_the_job(cluster, page):
    user, token = cluster.new_user()
    job = cluster.submit("sleep 600", user, resize="restart", resumable=True)
    running(job)
    sign_in(page, token, f"jobs/{job.id}")
    dialog = page.get_by_role("dialog")

    def resize(fewest, most):
        dialog.get_by_label("Fewest workers").fill(fewest)
        dialog.get_by_label("Most workers").fill(most)
        button(dialog, "Resize").click()

    button(page, "Resize").click()
    for fewest, most, problem in [
        ("2", "1", "2, cannot be more than the most, 1"),
        ("1", "5", "up to 4, since the cluster has room for 4"),
        ("0", "1.5", "whole numbers"),
    ]:
        resize(fewest, most)
        expect(dialog.get_by_role("alert")).to_contain_text(problem)
    resize("2", "2")
    running(job, workers=2)
    expect(tile(page, "Workers")).to_have_text("2")
    expect(card(page, "Events")).to_contain_text("from 1 to 2 workers")

    button(page, "Cancel").click()
    button(dialog, "Cancel the job").click()
    assert job.wait(120).state == "cancelled"
    expect(page.locator(".heading .badge")).to_have_text("cancelled")
    expect(page.locator(".heading button")).to_have_count(0)


def test_a_worker_that_warms_up_is_counted_as_that(cluster, page):
    copy_scripts(cluster)
    job = cluster.submit("python reports.py", workers=2)
    sign_in(page, cluster.token("admin"), f"jobs/{job.id}")

    expect(page.get_by_role("group", name="Workers")).to_have_text("Workers1 of 21 warming up")
    page.get_by_role("link", name="Cluster").click()
    expect(card(page, "Running")).to_contain_text("1 of 2, 1 warming up")


def test_an_admin_drains_and_undrains_a_node(cluster, page):
    sign_in(page, cluster.token("admin"))
    try:
        button(page, "Drain").click()
        button(page, "Drain the node").click()
        expect(card(page, "Device memory")).to_contain_text("drained")
        expect(page.get_by_role("group", name="Nodes online")).to_contain_text("1 drained")
        button(page, "Undrain").dblclick(delay=120)
        wait_for(lambda: not cluster.admin.nodes()[0].draining)
        expect(button(page, "Drain")).to_be_focused()
    finally:
        cluster.admin.undrain(cluster.admin.nodes()[0].name)
