"""The admin's day: finding jobs, saying who used what, and steering users and nodes."""

import asyncio
import csv
from datetime import datetime, timedelta
from pathlib import Path

import nats
import pytest

import elastrain
from elastrain_cluster.local.cluster import running_cluster
from elastrain_job_manager.api.usage import add_up
from elastrain_job_manager.store.history import Stay
from tests.support.cluster import SHORT_NODE_TIMEOUT, running, succeeded
from tests.support.tools import require
from tests.support.waiting import wait_for


def test_jobs_are_found_by_state_time_and_tags_and_usage_is_split(cluster):
    user, _ = cluster.new_user()
    mine = ["--user", user.whoami().name]
    good, bad = cluster.submit("true", user, tags=["a", "b"]), cluster.submit("false", user, tags="a")
    succeeded(good)
    bad.wait()

    def found(**filters):
        return [job.id for job in user.jobs(user=mine[1], **filters)]

    assert (found(tags="a"), found(tags=["a", "b"])) == ([bad.id, good.id], [good.id])
    assert found(since=datetime.now() + timedelta(hours=1)) == []
    assert [job["id"] for job in cluster.json("jobs", *mine, "--state", "failed", "--since", "1h")] == [
        bad.id
    ]
    assert "is none of queued" in cluster.cli("jobs", "--state", "broken", code=2).stderr
    cluster.cli("tag", bad.id, "a", "--remove")
    by_tag = csv.DictReader(cluster.cli("usage", *mine, "--by", "tag", "--csv").stdout.splitlines())
    assert [(row["tag"], row["jobs"]) for row in by_tag] == [("", "1"), ("a", "1"), ("b", "1")]
    now, hour = datetime.now(), timedelta(hours=1)
    for split, groups in {"job": [good.id, bad.id], "node": ["local"], "gpu_type": ["CPU"]}.items():
        rows = user.usage(now - hour, now + hour, by=split, user=mine[1])
        assert [getattr(row, split) for row in rows] == groups


def test_idle_time_is_cut_at_the_periods_and_at_the_workers_end():
    stay = Stay(1, "ann", ["n/gpu0", "n/gpu1"], 0.5, 0, 50, 150, worker_id=9)
    rows = add_up([stay], {9: [(60, 70), (90, 400)]}, [0, 100, 200], lambda stay: [(stay.user, "")])
    assert [(row.device_seconds, row.idle_device_seconds) for row in rows] == [(50, 20), (50, 50)]


def test_an_admin_cancels_all_of_one_users_work_and_can_make_another_admin(cluster):
    user, other = cluster.new_user()[0], cluster.new_user()[0]
    name = user.whoami().name
    job, bystander = cluster.submit("sleep 600", user), cluster.submit("sleep 600", other)
    search = user.submit_search({"n": "1..9"}, "sleep 600; echo {n}", at_once=1, workdir=cluster.workdir)
    for attempt in (lambda: other.cancel_jobs_of(name), lambda: other.set_admin(other.whoami().name)):
        with pytest.raises(elastrain.PermissionDeniedError):
            attempt()

    assert [each["state"] for each in cluster.json("cancel", "--user", name)] == ["cancelled"] * 2
    assert (job.status().ended, search.search().closed, bystander.status().ended) == (True, True, False)

    assert cluster.json("users", "set", name, "--admin")["admin"]
    assert [each.id for each in user.cancel_jobs_of(other.whoami().name)] == [bystander.id]
    assert "first admin" in cluster.cli("users", "set", "admin", "--no-admin", code=1).stderr


def test_up_tells_how_to_follow_the_bus(cluster):
    require("nats-server")
    record = running_cluster(cluster.home / "cluster")

    async def next_submit():
        bus = await nats.connect(record.nats_url, token=Path(record.nats_token_file).read_text().strip())
        subscription = await bus.subscribe("elastrain.events.job_submitted")
        await bus.flush()
        cluster.submit("true")
        message = await subscription.next_msg(timeout=60)
        await bus.close()
        return message.data

    assert "@" not in record.nats_url
    assert b"submitted it" in asyncio.run(next_submit())


@pytest.mark.slow
def test_a_node_is_drained_with_a_reason_and_removed_and_its_idle_hours_stay(machine):
    machine.env["ELASTRAIN_IDLE_AFTER"] = "1s"
    machine.serve("gpu-expander", "mem-controller", nats=False, node_timeout=SHORT_NODE_TIMEOUT)
    machine.join("old", "--slots", "1", "--no-isolate-users")
    running(job := machine.submit("sleep 600"))

    def usage():
        return machine.admin.usage(datetime.now() - timedelta(hours=1), datetime.now(), by="node")

    wait_for(lambda: usage()[0].idle_gpu_hours)
    said = machine.cli("drain", "old", "--reason", "new driver", "--wait", "--timeout", "1s", code=1).stderr
    assert f"Waiting for job {job.id}" in said
    assert "new driver" in machine.cli("nodes").stdout
    job.cancel(wait=False)
    assert machine.admin.wait_until_drained("old", 60).drain_reason == "new driver"
    assert "stop its daemon" in machine.cli("nodes", "remove", "old", code=1).stderr

    machine.kill("old")
    wait_for(lambda: not machine.admin.nodes()[0].online)
    machine.cli("nodes", "remove", "old")

    (row,) = usage()
    assert (machine.admin.nodes(), row.node) == ([], "old")
    assert 0 < row.idle_gpu_hours <= row.gpu_hours
