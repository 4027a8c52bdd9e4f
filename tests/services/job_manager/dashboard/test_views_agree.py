"""The sweep's page against `compare`, and the list of jobs, on a cluster that starts with a past."""

import re
import time

import pytest
from playwright.sync_api import expect

from elastrain.base import job_spec
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import JobRecord, State, UserRecord
from elastrain_job_manager.store.engines import open_engine
from elastrain_job_manager.store.transaction import Transaction
from tests.services.job_manager.dashboard.visiting import assert_fits_a_phone, on_a_phone, sign_in
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

JOBS = 120
DIVERGED, FAILED, BEST = 1, 2, 3


def swept_job(number):
    """The later the job, the better it fits its training data and the worse its validation loss."""
    others = dict.fromkeys(["accuracy", "auc", "precision", "recall"], 0.5 + number / 300)
    metrics = others | {f"val_{name}": 0.5 + number * 37 % JOBS / 300 for name in others}
    metrics |= {"loss": 1 / number, "val_loss": float("nan") if number == DIVERGED else number / 100}
    rate = f"1e-{number}" if number % 2 else f"0.{number}"
    spec = JobSpec(display_name="digits", shell_command="python train.py", parameters={"lr": rate})
    job = JobRecord("ann", job_spec.complete(spec), time.time(), sweep_id="sweep-1")
    job.state, job.ended_at = State.FAILED if number == FAILED else State.SUCCEEDED, time.time()
    job.metrics = {name: repr(value) for name, value in metrics.items()}
    return job


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("past")) as cluster:
        (cluster.home / "cluster").mkdir(mode=0o700, parents=True)
        engine = open_engine(cluster.home / "cluster/elastrain.db")
        with engine.begin() as connection:
            tx = Transaction(connection, time.time(), "")
            tx.save_user(UserRecord("ann", False, None, 1.0, "ann"))
            for number in range(1, JOBS + 1):
                tx.add_job(swept_job(number))
        engine.dispose()
        cluster.up("--slots", "1")
        yield cluster


def compared(cluster, *flags):
    return [f"#{job['id']}" for job in cluster.json("compare", "sweep-1", *flags)]


def test_the_sweeps_page_has_every_job_in_the_order_of_compare(cluster, page):
    sign_in(page, cluster.token("admin"), "jobs?sweep=sweep-1")
    rows, best = page.locator("tbody a.job"), page.locator("td:has-text('best') a")

    expect(rows).to_have_text(default := compared(cluster))
    assert (len(default), default[0], default[-2:]) == (JOBS, f"#{BEST}", [f"#{FAILED}", f"#{DIVERGED}"])
    expect(best).to_have_text(f"#{BEST}")

    page.get_by_role("button", name="val_auc").click()
    expect(rows).to_have_text(by_auc := compared(cluster, "--by", "val_auc"))
    page.get_by_role("button", name="val_auc").click()
    expect(rows).to_have_text(by_auc[::-1])
    expect(best).to_have_text(by_auc[0])

    page.get_by_label("Direction").select_option("lowest")
    expect(rows).to_have_text(compared(cluster, "--by", "val_auc", "--lowest"))

    page.get_by_role("button", name="lr").click()
    page.reload()
    expect(rows.first).to_have_text("#119")
    rates = [float(text) for text in page.locator("td.parameter").all_inner_texts()]
    assert rates == sorted(rates)

    page.goto("/#/jobs?sweep=sweep-1&by=gone")
    expect(page.locator("main")).to_contain_text('No job has a metric "gone"')
    on_a_phone(page)
    page.get_by_role("button", name="Rank by the default").click()
    expect(rows).to_have_text(default)
    for cell in ("td.ranked", "td.parameter"):
        expect(page.locator(cell).first).to_be_in_viewport(ratio=1)
    assert_fits_a_phone(page)


def test_back_from_a_job_returns_to_the_same_place_on_the_same_page(cluster, page):
    on_a_phone(page)
    sign_in(page, cluster.token("admin"), "jobs")
    page.get_by_role("button", name="Older").click()
    link = page.get_by_role("link", name="#30 digits")
    link.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("#30 digits")
    assert page.evaluate("scrollY") == 0

    page.go_back()
    expect(page.locator(".pages")).to_contain_text("Page 2")
    expect(link).to_be_in_viewport()
    assert_fits_a_phone(page)

    page.get_by_label("Name or id").fill("#10")
    expect(page.locator("tbody a.job")).to_have_text(["#10 digits"])
    page.get_by_label("Name or id").fill("sweep-1")
    expect(page.locator("tbody a.job")).to_have_count(50)


def test_a_user_who_is_added_joins_the_filter(cluster, page):
    sign_in(page, cluster.token("admin"), "jobs")
    menu = page.get_by_role("combobox", name="user")
    menu.select_option("ann")
    cluster.admin.add_user("amy")

    expect(menu.get_by_role("option")).to_have_text(["Any user", "admin", "amy", "ann"])
    expect(menu).to_have_value("ann")
    expect(page).to_have_url(re.compile("user=ann$"))
