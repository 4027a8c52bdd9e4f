"""How long the dashboard's views take in Chromium with 10,000 jobs, beside the same with 100.

python benchmarks/dashboard.py
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import ELASTRAIN
from elastrain import Client
from elastrain.base import job_spec
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import (
    JobRecord,
    NodeRecord,
    State,
    UserRecord,
    WorkerRecord,
    WorkerState,
)
from elastrain_job_manager.store import history
from elastrain_job_manager.store.engines import open_engine
from elastrain_job_manager.store.transaction import Transaction
from tests.services.job_manager.dashboard.visiting import CHROMIUM_FLAGS
from tests.support.tools import SEARCH_PATH

DAY = 86400
DEVICES = 8
USERS = [f"user{number}" for number in range(8)]

# Goes to an address or clicks, and resolves with the milliseconds until `selector` has been drawn.
TIMED = """([hash, button, selector]) => new Promise((resolve) => {
    const began = hash || button ? performance.now() : 0;
    if (hash) location.hash = hash;
    if (button) document.querySelector(button).click();
    const check = () => requestAnimationFrame(
        document.querySelector(selector) ? () => resolve(performance.now() - began) : check);
    check();
})"""
DAY_BUTTON = ".choices :nth-child(4)"
VIEWS = {
    "The cluster page, from a reload": ("", "", "main:has(.queue):has(.timeline)"),
    "The timeline of a day, with every job": ("", DAY_BUTTON, f"{DAY_BUTTON}[aria-pressed=true]"),
    "The list of jobs": ("#/jobs", "", ".pages"),
    "A search for the oldest job's name": ("#/jobs?query=oldest", "", "td [href='#/jobs/1']"),
    "A job's page, with full curves": ("#/jobs/1", "", "main:has(.plot):has(.events)"),
}


def write_history(path: Path, jobs: int, queued: int) -> None:
    """The others ran back to back on every device, over the last day."""
    draw, now = random.Random(0), time.time()
    seconds = DAY * DEVICES / (jobs - queued)
    engine = open_engine(path)
    with engine.begin() as connection:
        tx = Transaction(connection, now, "")
        tx.save_node(NodeRecord("local", "", "127.0.0.1", DEVICES, [], False))
        for user in USERS:
            tx.save_user(UserRecord(user, False, None, 1.0, user))
        for number in range(jobs):
            name = f"trial-{number}" if number else "oldest"
            spec = JobSpec(display_name=name, shell_command="python train.py", gpu_types=["H100"])
            start = min(now - DAY + number // DEVICES * seconds, now)
            job = JobRecord(draw.choice(USERS), job_spec.complete(spec), start)
            tx.add_job(job)
            if number >= jobs - queued:
                continue  # it waits for a type of device that the cluster lacks
            with tx.changing(job):
                job.state, job.started_at, job.ended_at = State.SUCCEEDED, start, min(start + seconds, now)
                devices = [f"local/slot{number % DEVICES}"]
                worker = WorkerRecord("local", devices, 0, 0, WorkerState.ENDED, start, ended_at=job.ended_at)
                job.ended_workers.append(worker)
        job = tx.job(1)
        for job.step in range(1, history.MAX_POINTS + 1):
            job.metrics = dict.fromkeys(["loss", "val_loss", "accuracy", "val_accuracy"], repr(draw.random()))
            tx.now += 1
            history.record_point(tx, job)
    engine.dispose()


@contextlib.contextmanager
def dashboard(browser: Browser, jobs: int, queued: int) -> Iterator[Page]:
    with tempfile.TemporaryDirectory() as home:
        Path(home, "cluster").mkdir(mode=0o700)
        write_history(Path(home, "cluster/elastrain.db"), jobs, queued)
        env = {name: value for name, value in os.environ.items() if not name.startswith("ELASTRAIN_")}
        env["ELASTRAIN_HOME"] = home
        up = [ELASTRAIN, "up", "--detach", "--port=0", f"--slots={DEVICES}", "--json"]
        address = json.loads(subprocess.run(up, check=True, capture_output=True, env=env).stdout)["address"]
        try:
            token = Path(home, "cluster/admin-token").read_text().strip()
            with Client(address, token) as client:
                port = client._session.describe_cluster().dashboard_port
            with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
                context.add_init_script(f"sessionStorage.setItem('elastrain-token', {json.dumps(token)})")
                page = context.new_page()
                page.goto(f"http://127.0.0.1:{port}/")
                yield page
        finally:
            subprocess.run([ELASTRAIN, "down", "--force"], check=True, capture_output=True, env=env)


def one_round(page: Page) -> list[float]:
    page.evaluate("history.replaceState(null, '', '#/')")
    page.reload(wait_until="commit")
    return [page.evaluate(TIMED, list(view)) for view in VIEWS.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--queued", type=float, default=0.1, help="the fraction of jobs that wait")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    sizes = (100, args.jobs)
    with sync_playwright() as playwright, contextlib.ExitStack() as stack:
        chromium = shutil.which("chromium", path=SEARCH_PATH) or sys.exit("Run `make tools` for Chromium.")
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        pages = [stack.enter_context(dashboard(browser, n, max(round(n * args.queued), 1))) for n in sizes]
        rounds = [[one_round(page) for page in pages] for _ in range(args.rounds)]

    print(f"Medians of {args.rounds} alternating rounds, with {args.queued:.0%} of the jobs queued")
    print(f"{'':<40}{sizes[0]:>8,} jobs{sizes[1]:>8,} jobs   ratio")
    for index, name in enumerate(VIEWS):
        few, many = (statistics.median(each[size][index] for each in rounds) for size in (0, 1))
        print(f"{name:<40}{few:>10.0f} ms{many:>10.0f} ms{many / few:>8.1f}")


if __name__ == "__main__":
    main()
