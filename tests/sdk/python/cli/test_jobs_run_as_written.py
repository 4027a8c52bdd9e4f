"""Sweeps, `after` and names, through the real command."""

import datetime
import re

import pytest

from elastrain import InvalidInputError
from tests.support.cluster import until


def test_each_job_of_a_sweep_has_its_own_seed_unless_one_is_given(cluster):
    def seeds(*flags):
        jobs = cluster.json("submit", "--sweep", "task=0..2", "--gpus", "9", *flags, "--command=true")["jobs"]
        return {job["seed"] for job in jobs}

    assert (len(seeds()), seeds("--seed", "7")) == (3, {7})


def test_after_takes_names_sweeps_and_handles(cluster):
    named = cluster.submit("true", name="prepare-data")
    sweep = cluster.admin.submit_sweep({"i": "1..2"}, "true", workdir=cluster.workdir)
    ids = [named.id, *(job.id for job in sweep.jobs())]

    job = cluster.json("submit", "--after", "prepare-d", "--after", sweep.id, "--command=true")

    assert job["spec"]["after"] == cluster.submit("true", after=[named, sweep]).status().spec["after"] == ids
    assert 'after: There is no job "typo"' in cluster.cli("submit", "--after=typo", "--", "ls", code=2).stderr
    assert (
        'No job has a metric "val_loss"' in cluster.cli("compare", sweep.id, "--by=val_loss", code=2).stderr
    )


def test_the_sdk_takes_no_object_whose_text_would_be_its_repr(cluster):
    for keys in [
        {"command": print},
        {"command": ["python", object()]},
        {"command": "ls", "env": {"A": None}},
    ]:
        with pytest.raises(InvalidInputError, match="expected text or a number"):
            cluster.submit(**keys)
    with pytest.raises(InvalidInputError, match="has no text"):
        cluster.admin.submit_sweep({"activation": [abs]}, "true", workdir=cluster.workdir)
    job = cluster.submit(["ls", cluster.workdir], time_limit=datetime.timedelta(hours=2))
    assert job.status().spec["time_limit"] == "2h"


def test_a_name_cannot_turn_the_text_around_it(cluster):
    name = "a\u202eb\u2066c"
    job = cluster.submit("true", name=name)
    job.wait()
    commands = [["jobs"], ["status", job.id], ["submit", "--dry-run", "--name", name, "--", "ls"]]
    for printed in (cluster.cli(*command).stdout for command in commands):
        assert "a\\u202eb\\u2066c" in printed.lower() and "\u202e" not in printed


def test_a_long_queue_is_listed_in_part_but_with_all_that_runs(cluster):
    running = cluster.submit("sleep 600")
    until(running, lambda status: status.state == "running")
    sweep = cluster.admin.submit_sweep({"i": range(130)}, "true", workdir=cluster.workdir, gpus=9)

    listed = cluster.cli("jobs")

    sweep.cancel(wait=False)
    assert len(listed.stdout.splitlines()) == 101 and "--all" in listed.stderr
    assert re.search(rf"^{running.id} .* running", listed.stdout, re.MULTILINE)
