"""Searches: their values, their early stops, and their life in the cluster."""

import math

import pytest

import elastrain
from elastrain.base import search_space
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.search_pb2 import Search
from elastrain_job_manager.domain.tuner import Tuner
from tests.support.cluster import log_of, succeeded
from tests.support.waiting import wait_for

# One after another: the first trial is good, the second fails, the third diverges, and the others are worse.
TRIAL = """
set +e
n=$(cat "$COUNTER"); echo $((n + 1)) > "$COUNTER"
case $n in 0) loss=1;; 1) exit 3;; 2) loss=NaN;; *) loss=$n;; esac
for step in 1 2; do echo "{\\"step\\": $step, \\"val_loss\\": $loss}" >> "$ELASTRAIN_METRICS_FILE"; done
echo $lr > model
[ $n = 0 ] || sleep 600
"""


def search_of(*flags, **settings):
    axes = [search_space.read_axis(*flag.split("=")) for flag in flags]
    return search_space.complete(Search(axes=axes, **settings), JobSpec(argv=["train"]))


@pytest.mark.parametrize(
    ("flag", "settings", "cause"),
    [
        ("lr=log:0..1", {}, "starts above zero"),
        ("lr=0.5..0.1", {}, "does not rise"),
        ("lr=1e-3..", {}, "is no range"),
        ("lr=1..1e999", {}, "lie within"),
        ("act=a,a", {}, "differ"),
        ("a b=1..2", {}, "is not a name"),
        ("n=1..2", {"trials": 1001}, "from 1 to 1000"),
        ("n=1..2", {"metric": "oddness"}, "--highest or --lowest"),
    ],
)
def test_a_bad_search_is_refused(flag, settings, cause):
    with pytest.raises(elastrain.InvalidInputError, match=cause):
        search_of(flag, **settings)


def test_values_lie_in_their_ranges_and_move_towards_the_best():
    tuner, distances = Tuner(search_of("lr=log:1e-5..1e-1", "layers=2..8", "act=relu,gelu"), seed=1), []
    for _ in range(40):
        number, values = tuner.propose()
        assert 1e-5 <= float(values["lr"]) <= 1e-1
        assert (int(values["layers"]) in range(2, 9), values["act"] in ("relu", "gelu")) == (True, True)
        distances.append(abs(math.log10(float(values["lr"])) + 4))
        tuner.finish(number, distances[-1])
    assert sum(distances[-10:]) < sum(distances[:10]) / 2


def test_a_trial_is_judged_by_its_count_of_reports_and_a_repeated_step_is_not_counted():
    tuner = Tuner(search_of("n=1..9"), seed=1)
    good, bad = tuner.adopt({"n": "1"}), tuner.adopt({"n": "2"})
    assert [tuner.should_stop(good, step, 1.0) for step in (10, 20)] == [False, False]
    assert [tuner.should_stop(bad, step, 2.0) for step in (500, 500, 1000)] == [False, False, True]


def submit_trials(cluster, trials, script=TRIAL):
    (cluster.workdir / "trial.sh").write_text(script)
    (counter := cluster.workdir.parent / "counter").write_text("0")
    flags = ["--search", "lr=log:1e-5..1e-1", "--trials", trials, "--at-once", 1, "--stop-early", "val_loss"]
    said = cluster.cli("submit", *flags, "--env", f"COUNTER={counter}", "--", "sh", "trial.sh")
    return cluster.admin.sweep(said.stdout.strip())


def outcomes(jobs):
    return ["stopped early" if job.stopped_early else job.state for job in jobs]


def test_a_search_outlasts_failures_stops_weak_trials_and_hands_on_its_best(cluster):
    search = submit_trials(cluster, 4)
    taker = cluster.submit("cat model", inputs={"model": f"best:{search.id}/model"})

    said = cluster.cli("wait", search.id).stderr

    jobs = search.jobs()
    assert outcomes(jobs) == ["succeeded", "failed", "stopped early", "stopped early"]
    assert f"Job {jobs[0].id} is the best" in said
    assert [job["id"] for job in cluster.json("compare", search.id)][::3] == [jobs[0].id, jobs[2].id]
    assert succeeded(taker).started_at >= jobs[-1].ended_at[:19]
    assert log_of(taker) == jobs[0].parameters["lr"] + "\n"


def test_a_cancelled_search_makes_no_more_trials_and_tells_others_nothing(cluster):
    owner, other = cluster.new_user()[0], cluster.new_user()[0]
    keys = {"by": "private_loss", "trials": 9, "at_once": 2, "workdir": cluster.workdir, "request_id": "once"}
    search = owner.submit_search({"n": "1..1000"}, "sleep 600; echo {n}", **keys)
    follower = cluster.submit("true", owner, after=search)
    assert owner.submit_search({"n": "1..1000"}, "sleep 600; echo {n}", **keys).id == search.id
    assert other.sweep(search.id).search().metric is None
    with pytest.raises(elastrain.PermissionDeniedError):
        other.sweep(search.id).cancel()

    assert outcomes(search.cancel()) == ["cancelled"] * 2

    assert f"{search.id}, which ended as cancelled" in follower.wait().reason
    assert (search.search().made_trials, search.search().closed) == (2, True)
    assert "Cancelled by" in cluster.cli("wait", search.id, code=1).stderr


@pytest.mark.slow
def test_a_search_remembers_its_trials_when_the_job_manager_is_killed(machine):
    machine.serve("gpu-expander", "mem-controller", nats=False)
    machine.join("node", "--slots", "1", "--no-isolate-users")
    # The second trial holds the search up until the test lets it fail.
    held = TRIAL.replace("1) exit 3", '1) until [ -e "$COUNTER.go" ]; do sleep 0.1; done; exit 3')
    search = submit_trials(machine, 4, held)
    wait_for(lambda: [job.state for job in search.jobs()] == ["succeeded", "running"])

    machine.kill("job-manager")
    (machine.folder / "counter.go").touch()
    machine.start("job-manager")

    assert outcomes(search.wait(80)) == ["succeeded", "failed", "stopped early", "stopped early"]
    assert len({job.parameters["lr"] for job in search.jobs()}) == 4
