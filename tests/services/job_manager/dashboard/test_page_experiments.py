"""A search, a comparison, a rerun and the team's page, in a real browser."""

import tarfile

import pytest
from playwright.sync_api import expect

from tests.services.job_manager.dashboard.visiting import assert_fits_a_phone, card, on_a_phone, sign_in
from tests.support.cluster import succeeded

pytestmark = pytest.mark.slow

REPORT = """echo '{"step": 1, "val_loss": 9}' >> $ELASTRAIN_METRICS_FILE"""


def test_a_search_is_charted_and_cancelled_whole(cluster, page):
    user, token = cluster.new_user()
    line = REPORT.replace("9", "{lr}") + "; echo {act}; sleep 600"
    space = {"lr": "log:1e-5..1e-1", "act": ["<b>relu</b>"]}
    search = user.submit_search(space, line, at_once=2, workdir=cluster.workdir)
    on_a_phone(page)
    sign_in(page, token, f"jobs?sweep={search.id}")

    for title in ("Best so far", "Curves of val_loss", "val_loss against lr", "val_loss against act"):
        expect(page.get_by_role("img", name=title)).to_be_attached()
    expect(card(page, "val_loss against act")).to_contain_text("<b>relu</b>")
    assert_fits_a_phone(page)
    page.get_by_role("button", name="Cancel all").click()
    page.get_by_role("button", name="Cancel the search").click()

    expect(card(page, search.id)).to_contain_text("2 cancelled")
    assert search.search().closed


def test_a_job_is_rerun_and_compared_with_its_rerun(cluster, page):
    user, token = cluster.new_user()
    (cluster.workdir / "train.py").write_text("pass")
    succeeded(job := cluster.submit(REPORT, user, exact=False))
    sign_in(page, token, f"jobs/{job.id}")

    with page.expect_download() as download:
        page.get_by_role("button", name="History as CSV").click()
    assert download.value.path().read_text().splitlines()[1].endswith(",9")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download its code").click()
    with tarfile.open(download.value.path()) as code:
        assert code.extractfile(f"job-{job.id}-code/train.py").read() == b"pass"
    page.get_by_role("button", name="Tags").click()
    page.get_by_role("textbox", name="Tags").fill("paper")
    page.get_by_role("button", name="Save the tags").click()
    expect(page.get_by_role("link", name="#paper")).to_be_visible()
    page.get_by_role("button", name="Rerun").click()
    expect(page.get_by_role("dialog")).to_contain_text("ran with exact: false")
    page.get_by_role("button", name="Rerun the job").click()
    page.get_by_role("link", name="Compare").click()

    expect(card(page, "What differs")).to_contain_text("are the same")
    assert [each.provenance.rerun_of for each in user.jobs(user=user.whoami().name, tags="paper")] == [
        job.id,
        None,
    ]


def test_an_admin_reads_usage_and_makes_an_admin(cluster, page):
    user, _ = cluster.new_user()
    succeeded(cluster.submit("true", user, tags="on-the-page"))
    on_a_phone(page)
    sign_in(page, cluster.token("admin"), "team")

    page.get_by_label("Split").select_option("SPLIT_TAG")
    expect(card(page, "Usage")).to_contain_text("on-the-page")
    assert_fits_a_phone(page)
    row = card(page, "Users").get_by_role("row").filter(has=page.get_by_text(user.whoami().name, exact=True))
    row.get_by_role("button", name="Make an admin").click()
    page.get_by_role("dialog").get_by_role("button", name="Make an admin").click()

    expect(row).to_contain_text("Make a user")
    assert user.whoami().admin
