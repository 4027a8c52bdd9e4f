import json
import subprocess
import sys

import pytest

from elastrain.base.errors import InvalidInputError
from elastrain_gpu_expander.simulation.policies import replay_with
from elastrain_gpu_expander.simulation.report import summarise
from elastrain_gpu_expander.simulation.rules import LIVE, PUBLISHED
from elastrain_gpu_expander.simulation.trace import read_profiles, read_workload, uniform_nodes

PROFILES = """application,batch_size,total_steps,gpus,nodes,step_seconds
scales,64,1000,1,1,4.0
scales,64,1000,2,1,2.0
scales,64,1000,4,1,1.0
stalls,64,1000,1,1,4.0
stalls,64,1000,2,1,2.0
stalls,64,1000,4,1,8.0
long,64,100000,4,1,1.0
"""
HEADER = "name,time,application,num_replicas,batch_size\n"


@pytest.fixture
def replayed(tmp_path):
    def replay(rows, policy="elastrain", rules=PUBLISHED, profiles=PROFILES, header=HEADER):
        (tmp_path / "step_times.csv").write_text(profiles)
        (tmp_path / "jobs.csv").write_text(header + rows)
        jobs, nodes = read_workload(tmp_path / "jobs.csv", read_profiles(tmp_path)), uniform_nodes(1, 4)
        return summarise(policy, replay_with(policy, jobs, nodes, rules), nodes)

    return replay


def ends(report):
    return {job.name: job.end_seconds for job in report.jobs}


def test_under_the_published_rules_a_job_waits_for_a_round_and_then_30_seconds(replayed):
    report = replayed("a,10,scales,2,64\n")
    assert ends(report) == {"a": 60 + 30 + 1000}
    assert (report.mean_jct_seconds, report.utilisation) == (1080, pytest.approx(1030 / 1080))
    assert ends(replayed("a,10,scales,2,64\n", "fifo")) == {"a": 60 + 30 + 2000}


def test_under_the_live_rules_a_job_trains_on_while_its_new_workers_start(replayed):
    assert ends(replayed("a,10,scales,2,64\n", rules=LIVE)) == {"a": 10 + 30 + 30 + 1 + (1000 - 30 / 4)}


def test_a_speed_that_is_learnt_costs_a_try(replayed):
    given = replayed("a,0,stalls,1,64\n", rules=LIVE)
    learnt = replayed("a,0,stalls,1,64\n", rules=LIVE.knowing(speeds=False, lengths=True))
    assert (given.resizes, learnt.resizes) == (1, 2)
    assert given.mean_jct_seconds < learnt.mean_jct_seconds < given.mean_jct_seconds + 30


def test_fifo_blocks_behind_a_large_job_where_tiresias_skips_it(replayed):
    rows = "a,0,scales,2,64\nb,0,scales,4,64\nc,0,scales,2,64\n"
    assert ends(replayed(rows, "fifo")) == {"a": 2030, "b": 3070, "c": 3120 + 2030}
    assert ends(replayed(rows, "tiresias")) == {"a": 2030, "b": 3070, "c": 2030}


def test_tiresias_demotes_a_job_after_16_gpu_hours(replayed):
    assert ends(replayed("a,0,long,4,64\nb,60,scales,4,64\n", "tiresias"))["b"] == 4 * 3600 + 1030


def test_optimus_adds_gpus_only_while_they_help(replayed):
    assert ends(replayed("a,0,stalls,1,64\n", "optimus")) == {"a": 2030}


def test_a_user_column_brings_fair_shares_into_play(replayed):
    rows = "a,0,scales,1,64,ann\nb,0,scales,1,64,ann\nc,0,scales,1,64,bob\n"
    assert ends(replayed(rows, header=HEADER.replace("\n", ",user\n")))["c"] == 2030


def test_files_as_a_spreadsheet_saves_them_read_like_clean_ones(replayed):
    saved = "\ufeffStep times\n" + PROFILES.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    header = "Name;Time (s);Application;Num Replicas;Batch Size\n"
    assert replayed("a;10,5;Scales;2;64\n\n", profiles=saved, header=header) == replayed(
        "a,10.5,scales,2,64\n"
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "jobs.csv has no rows"),
        ("a,soon,scales,1,64\n", 'jobs.csv:2: time: "soon" is not a number'),
        ("a,0,bert,1,64\n", 'application: "bert" has no profile. There are: long, scales, stalls.'),
        ("a,0,scales,1,32\n", 'batch_size: "32" has no profile. There are: 64.'),
        ("a,0,scales,3,64\n", "no row for 3 GPUs. Choose from 1, 2, 4."),
        ("a,0,scales,1.5,64\n", "must be a whole number"),
        ("a,0,scales,1,64\na,5,scales,1,64\n", 'jobs.csv:3: name: "a" is also on'),
    ],
)
def test_a_bad_workload_is_named_with_its_place(replayed, rows, message):
    with pytest.raises(InvalidInputError, match=message):
        replayed(rows, "fifo")


def test_the_command_prints_json_and_refuses_bad_flags(machine, replayed, tmp_path):
    replayed("a,10,scales,2,64\n")
    command = ["simulate", tmp_path / "jobs.csv", "--profiles", tmp_path, "--nodes", 1]

    result = machine.json(*command)

    assert result["mean_jct_seconds"] == 1080
    assert {"name": "a", "submit_seconds": 10, "end_seconds": 1090}.items() <= result["jobs"][0].items()
    assert "Choose from elastrain, fifo" in machine.cli(*command, "--policy", "sjf", code=2).stderr
    too_small = machine.cli(*command, "--gpus-per-node", 1, "--policy", "fifo", code=2)
    assert "a needs 2 GPUs, but the cluster has 1" in too_small.stderr


@pytest.mark.slow
def test_the_command_prints_a_table_and_draws_the_timeline(machine, replayed, tmp_path):
    replayed("a,10,scales,2,64\n")
    result = machine.cli("simulate", tmp_path / "jobs.csv", "--profiles", tmp_path, "--chart", "run.svg")
    assert result.stdout.startswith("Simulation of 1 job") and "1080 s (18m)" in result.stdout
    assert "PolyCollection" in (machine.workdir / "run.svg").read_text()


@pytest.mark.slow
def test_the_service_loads_no_numeric_library():
    code = "import json, sys, elastrain_gpu_expander.service; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert {"numpy", "numba", "matplotlib"}.isdisjoint(loaded)
