import json
import re
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain_cluster.commands.plan import plan
from elastrain_planner.files import order

EXAMPLES = Path(__file__).parents[3] / "examples" / "planner"
PRICES = ["--prices", str(EXAMPLES / "prices-2026-12.csv")]
TWO_TASKS = """
boot_time: 0s
deadline: 9h
tasks:
  - {name: first, runtime: {T4: 2h, V100: 1h}}
  - {name: second, after: first, runtime: {L4: 2h}}
"""


def elastrain_plan(*arguments):
    app = typer.Typer()
    app.command()(plan)
    return CliRunner(env={"COLUMNS": "50"}).invoke(app, list(map(str, arguments)))


@pytest.fixture
def plan_unpacked(tmp_path):
    def run(*flags, text=TWO_TASKS):
        (tmp_path / "tasks.yaml").write_text(text)
        return elastrain_plan(tmp_path / "tasks.yaml", *PRICES, "--algorithm", "per-task", *flags)

    return run


def test_a_plan_is_printed_with_its_gantt_chart(plan_unpacked):
    assert re.sub(r"\w+ \d{4}-\S+ \d\d:\d\d [^)]+", "DATE", plan_unpacked().stdout).splitlines() == [
        "LEASE    VM    GPUS  WHERE    START  END  COST   TASKS",
        "lease-1  t4-1  1xT4  us-east  0s     2h   $1.10  first",
        "lease-2  l4-1  1xL4  us-east  2h     4h   $1.70  second",
        "",
        "lease-1 |[first==============                    |",
        "lease-2 |                    [second=============|",
        "        0s                                      4h",
        "",
        "Cost:         $2.80 for 2 tasks on 2 VMs",
        "Ends after:   4h (deadline 9h, at DATE)",
        "Margin:       everything may take 125% longer (at least 10%, by --margin)",
        "Saving:       $0.00 (0.0%) less than one VM a task, at $2.80",
        "Lower bound:  $2.80, so this plan is the cheapest",
    ]


def test_flags_override_the_file(plan_unpacked):
    printed = json.loads(plan_unpacked("--json", "--deadline", "3h", "--region", "eu-west").stdout)
    keys = ("id", "instance_type", "region", "start_seconds", "end_seconds", "cost")
    assert [tuple(lease[key] for key in keys) for lease in printed["leases"]] == [
        ("lease-1", "v100-1", "eu-west", 0, 3600, 3.2),
        ("lease-2", "l4-1", "eu-west", 3600, 10800, 1.84),
    ]
    second = {"name": "second", "lease": "lease-2", "start_seconds": 3600, "end_seconds": 10800}
    assert printed["tasks"][1] == second | {"gpu_indexes": [0]}
    assert (printed["cost"], printed["makespan_seconds"], printed["feasible"]) == (5.04, 10800, True)
    assert printed["lower_bound"] == pytest.approx(5.04, rel=1e-5)


@pytest.mark.parametrize(
    ("key", "flags", "spot"), [("", ["--spot"], True), ("spot: true", ["--no-spot"], False)]
)
def test_spot_is_a_flag_too(plan_unpacked, key, flags, spot):
    printed = json.loads(plan_unpacked("--json", *flags, text=key + TWO_TASKS).stdout)
    assert [lease["spot"] for lease in printed["leases"]] == [spot, spot]


def test_an_impossible_deadline_prints_the_nearest_plan_and_fails(plan_unpacked):
    result = plan_unpacked("--json", "--deadline", "1h")
    printed = json.loads(result.stdout)
    assert (printed["feasible"], printed["makespan_seconds"]) == (False, 3 * 3600)
    assert type(result.exception) is ElastrainError
    assert str(result.exception) == printed["shortfall"]


@pytest.mark.parametrize(
    ("flags", "vm", "kept"),
    [([], "v100-1", True), (["--margin", "0"], "t4-1", True), (["--margin", "200%"], "v100-1", False)],
)
def test_a_plan_keeps_a_margin_or_else_is_the_fastest(plan_unpacked, flags, vm, kept):
    text = "deadline: 1h3m\ntasks: [{name: a, runtime: {T4: 1h, V100: 30m}}]"
    printed = json.loads(plan_unpacked("--json", *flags, text=text).stdout)
    assert (printed["leases"][0]["instance_type"], printed["keeps_margin"]) == (vm, kept)
    assert printed["feasible"]


def test_a_flag_replaces_a_deadline_that_has_passed(plan_unpacked):
    text = TWO_TASKS.replace("9h", "2020-01-01")
    assert "has passed" in str(plan_unpacked(text=text).exception)
    assert (
        json.loads(plan_unpacked("--json", "--deadline", "5h", text=text).stdout)["deadline_seconds"] == 18000
    )


def test_a_date_in_the_file_stays_put_while_the_prices_are_read(plan_unpacked, monkeypatch):
    clock, read_prices = [1_800_000_000.0], order.read_prices

    def slowly(source):
        clock[0] += 100
        return read_prices(source)

    monkeypatch.setattr(order, "read_prices", slowly)
    monkeypatch.setattr(time, "time", lambda: clock[0])
    assert (
        "at Wed 2027-01-20 17:00 " in plan_unpacked(text=TWO_TASKS.replace("9h", "2027-01-20 17:00")).stdout
    )


def test_an_own_gpu_goes_by_the_tasks_name_for_it_or_is_said_to_be_unused(plan_unpacked):
    result = plan_unpacked("--json", text="own: [{gpu_type: Tesla T4}, {gpu_type: L-4}]" + TWO_TASKS)
    assert re.findall('No task has a runtime on your own "(.+)"', result.stderr) == ["L-4"]


def test_price_lists_that_name_no_cloud_are_said_to_count_as_one(plan_unpacked, tmp_path):
    (tmp_path / "other.csv").write_text("InstanceType,AcceleratorName,AcceleratorCount,Price\nvm,T4,1,9")
    assert "2 price lists name no cloud" in plan_unpacked("--prices", tmp_path / "other.csv").stderr
    assert not plan_unpacked().stderr


def test_a_margin_that_only_the_budget_rules_out_is_said_to_be(plan_unpacked):
    text = "deadline: 1h3m\nbudget: 1\ntasks: [{name: a, runtime: {T4: 1h, V100: 30m}}]"
    assert "keeps 10% within the budget" in plan_unpacked(text=text).stdout


def test_a_task_without_a_gpu_takes_the_cheapest_vm_with_or_without_one(plan_unpacked, tmp_path):
    text = "tasks: [{name: a, gpus: 0, runtime: 1h}]"
    assert "t4-1" in plan_unpacked(text=text).stdout
    (tmp_path / "cpus.csv").write_text("InstanceType,AcceleratorName,AcceleratorCount,Price\nplain,,,0.1")
    assert "lease-1  plain  none" in plan_unpacked("--prices", tmp_path / "cpus.csv", text=text).stdout


def test_a_plan_may_cost_nothing(plan_unpacked, tmp_path):
    (tmp_path / "lab.csv").write_text("InstanceType,AcceleratorName,AcceleratorCount,Price\nlab,T4,1,0")
    text = "tasks: [{name: a, runtime: {T4: 1h}}]"
    printed = plan_unpacked("--prices", tmp_path / "lab.csv", "--front", text=text).stdout
    assert "$0.00 for 1 task on 1 VM" in printed
    assert "lab, priced at 0" in printed


def test_an_unknown_gpu_is_named_even_if_the_task_has_others(plan_unpacked):
    result = plan_unpacked(text=TWO_TASKS.replace("V100", "V1000"))
    assert result.exit_code == 0
    assert 'tasks.yaml:5: there is no price for the GPU type "V1000". Did you mean V100?' in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--deadline", "8"], '--deadline: "8" has no unit'),
        (["--budget", "0"], '--budget: "0" is not an amount'),
        (["--time-limit", "1h"], "at most 10m"),
        (["--algorithm", "magic"], '--algorithm: there is no "magic"'),
        (["--chart", "plan.doc"], "must end in one of .svg"),
        (["--chart", "nowhere/plan.svg"], 'there is no folder "nowhere"'),
        (["--prices", "absent.csv"], "absent.csv: No such file"),
    ],
)
def test_a_bad_flag_is_named(plan_unpacked, flags, message):
    error = plan_unpacked(*flags).exception
    assert isinstance(error, InvalidInputError)
    assert message in str(error)


def test_names_stay_text_in_the_terminal_and_the_chart(plan_unpacked, tmp_path):
    text = r'tasks: [{name: "<b>$\\frac$[red]\e[2J", runtime: {T4: 1h}}]'
    result = plan_unpacked("--chart", tmp_path / "plan.svg", text=text)
    assert "<b>$\\frac$[red]" in result.stdout
    assert "\x1b" not in result.stdout
    assert "<b>$\\frac$[red] [2J" in ElementTree.parse(tmp_path / "plan.svg").getroot().itertext()


@pytest.mark.slow
def test_the_example_saves_money_and_draws_its_front(tmp_path):
    flags = ["--front", "--iterations", "1", "--chart", tmp_path / "plan.svg"]
    printed = elastrain_plan(EXAMPLES / "tasks.yaml", *PRICES, *flags).stdout
    assert "less than one VM a task" in printed
    assert "# this plan\n" in printed
    assert "What it costs to finish sooner" in (tmp_path / "plan.svg").read_text()


def test_loading_the_command_loads_no_part_of_the_planner():
    heavy = "{'numpy', 'numba', 'highspy', 'matplotlib', 'elastrain_planner'}"
    code = f"import sys, elastrain_cluster.commands.plan; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
