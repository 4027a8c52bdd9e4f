from datetime import UTC, datetime, timedelta, timezone

import pytest

from elastrain.base.errors import InvalidInputError
from elastrain.base.units import parse_size
from elastrain_planner.files.tasks import parse_deadline, read_tasks
from elastrain_planner.model import Billing, Order, Quota, SpotRisk, Task, TransferPrices, own_machine

TASKS = (Task("prepare data", {"T4": 5400}), Task("train", {"T4": 9000, "V100": 1800}, 2, ("prepare data",)))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text: str, name: str = "tasks.yaml", now=None) -> Order:
        (tmp_path / name).write_bytes(text.encode())
        return read_tasks((tmp_path / name).relative_to(tmp_path), now)

    return read


def test_every_key_of_a_task_file(read):
    text = """
deadline: 8h
margin: 25%
own: [{gpu_type: T4, gpus: 2, machines: 2, free_from: 1h}, {gpu_type: V100, free_from: 2020-01-01}]
transfer: {between_clouds: 0.12}
budget: $1,200.50
Billing: Hourly
boot-time: 90s
regions: [east, west]
spot: {checkpoint_interval: 5m}
quotas:
  - {gpu_type: V100, region: east, max_gpus: 8}
  - max_vms: 20
tasks:
  - name: no
    runtime:
      T4: 1,5h
    command: python a.py > log
  - {name: 010, gpus: 2, after: no, runtime: {V100: "0:30:00"}, command: [python, b.py]}
  - {name: c, gpus: 0, runtime: 10m, requirements: r.txt, output_size: 2GB}
"""
    assert read(text) == Order(
        tasks=(
            Task("no", {"T4": 5400}, command=("/bin/sh", "-c", "python a.py > log")),
            Task("010", {"V100": 1800}, 2, ("no",), ("python", "b.py")),
            Task("c", {"CPU": 780}, 0, requirements="r.txt", output_gb=parse_size("2GB") / 1e9),
        ),
        vm_types=(),
        deadline=8 * 3600,
        budget=1200.5,
        billing=Billing.HOURLY,
        boot_time=90,
        quotas=(Quota(8, counts_gpus=True, region="east", gpu_type="V100"), Quota(20)),
        spot_risk=SpotRisk(checkpoint_interval=300),
        regions=("east", "west"),
        margin=0.25,
        own=(
            own_machine("own-1", "T4", [3600, 3600]),
            own_machine("own-2", "T4", [3600, 3600]),
            own_machine("own-3", "V100", [0]),
        ),
        transfer=TransferPrices(between_clouds=0.12),
    )


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Friday", datetime(2027, 1, 1, 23, 59)),
        ("fri 5pm", datetime(2027, 1, 1, 17)),
        ("Thursday", datetime(2026, 12, 31, 23, 59)),
        ("Thursday at 9:30", datetime(2027, 1, 7, 9, 30)),
        ("tomorrow 12am", datetime(2027, 1, 1)),
        ("2027-01-01 17:00", datetime(2027, 1, 1, 17)),
        ("Fri 2027-01-01 17:00", datetime(2027, 1, 1, 17)),
        ("2027-01-04", datetime(2027, 1, 4, 23, 59)),
        ("2027-01-03T17:00:00+02:00", datetime(2027, 1, 3, 15, tzinfo=UTC)),
        ("2027/01/08 17:00", datetime(2027, 1, 8, 17)),
        ("Jan 8", datetime(2027, 1, 8, 23, 59)),
        ("8th January 2027 at 5pm", datetime(2027, 1, 8, 17)),
        ("Friday, January 8, 2027, 17:00", datetime(2027, 1, 8, 17)),
        ("1 May 9am", datetime(2027, 5, 1, 9)),
        ("1:30:00", datetime(2026, 12, 31, 13, 30)),
    ],
)
def test_a_deadline_may_be_a_date(text, meant):
    thursday_noon = datetime(2026, 12, 31, 12).timestamp()
    assert parse_deadline(text, thursday_noon) == meant.timestamp() - thursday_noon


@pytest.mark.parametrize("hours", [-12, 14])  # one of them has another date than this machine, wherever it is
@pytest.mark.parametrize("hour", [1, 22])
@pytest.mark.parametrize("day", ["Friday", "today"])
def test_a_day_is_that_of_the_time_zone_given(day, hour, hours):
    friday = datetime(2027, 1, 1, hour, tzinfo=timezone(timedelta(hours=hours))).timestamp()
    assert parse_deadline(f"{day} 23:00 {hours:+03}:00", friday) == (23 - hour) * 3600


@pytest.mark.parametrize(
    ("text", "hours"),
    [("now", 0), ("today", 0), ("Thursday", 0), ("tomorrow", 12), ("Saturday", 36), ("fri 9am", 21)],
)
def test_a_machine_that_is_free_from_a_day_is_free_all_that_day(read, text, hours):
    file = f"own: [{{gpu_type: T4, free_from: {text}}}]\ntasks: [{{name: a, runtime: {{T4: 1h}}}}]"
    assert read(file, now=datetime(2026, 12, 31, 12).timestamp()).own[0].free_after == (hours * 3600,)


def test_a_machine_with_too_many_gpus_is_told_of_machines(read):
    with pytest.raises(InvalidInputError, match="gpus: one machine has 1 to 64 GPUs, not 96"):
        read("own: [{gpu_type: T4, gpus: 96}]")


def test_a_slip_in_the_column_of_output_sizes_is_not_passed_over(read):
    with pytest.raises(InvalidInputError, match="Did you mean output_size"):
        read("name,runtime_T4,output_sizes\na,1h,2TB", "tasks.csv")


@pytest.mark.parametrize(
    "text",
    [
        "name,gpus,after,runtime_T4,runtime_V100\nprepare data,,,1h30m,\ntrain,2,prepare data,2.5h,30m\n",
        "My runs\r\n\r\nTask;GPUs;After;Hours T4;Minutes V100;Note\r\nprepare data;1;;1,5;-;x\r\n"
        "train;2,0;prepare data;2,5;30;\r\n",
        'name,seconds_T4,seconds_V100,gpus,after\nprepare data,"5,400.0",,1,\n'
        'train,"9,000",1800,2,prepare data\n',
    ],
    ids=["durations", "semicolons and a title", "thousands"],
)
def test_a_sheet_of_tasks_reads_the_same_however_it_was_saved(read, text):
    assert read(text, "tasks.csv").tasks == TASKS


def test_in_a_sheet_spaces_commas_and_semicolons_part_the_names_in_after(read):
    tasks = read('name,after,runtime_T4\nz,"a b, c;d",1h\n', "tasks.csv").tasks
    assert tasks[0].after == ("a", "b", "c", "d")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "tasks.yaml has no tasks"),
        ("dedline: 8h", "tasks.yaml:1: dedline: unknown key. Did you mean deadline"),
        ("deadline: 8", 'tasks.yaml:1: deadline: "8" has no unit'),
        ("deadline: 0", '"0" is too short'),
        ("deadline: 400d", "above the limit of 366 days"),
        ("deadline: 2020-01-01 17:00", "has passed"),
        ("deadline: 2020-02-30", "is not a date: day"),
        ("deadline: Mon 2027-01-01", "2027-01-01 is a Friday"),
        ("deadline: 8/1/2027", "Write, say, 8h, Friday or"),
        ("deadline: Fryday", "Write, say, 8h, Friday or"),
        ("margin: 10", '"10" is not a percentage'),
        ("own: [{gpus: 4}]", "has no GPU type"),
        ("own: [{gpu_type: T4, machines: 999999}]", "limit of 400 machines"),
        ("budget: lots", '"lots" is not an amount of dollars'),
        ("budget: 1,200", "can be read in two ways"),
        ("deadline:", 'tasks.yaml:1: deadline: "" is not a duration'),
        ("billing: monthly", "Write per-second or hourly"),
        ("spot: maybe", "neither true nor false"),
        ("quotas: [{gpu_type: T4}]", "either max_vms or max_gpus"),
        ("tasks:\n- runtime: {T4: 1h}", "tasks.yaml:2: this task has no name"),
        ("tasks:\n- {name: a, runtime: 1h}", "tasks.yaml:2: runtime: name the GPU type too"),
        ("tasks:\n- {name: a, runtime: {T4: 90}}", 'tasks.yaml:2: T4: "90" has no unit'),
        ("tasks:\n- {name: a, gpus: 0.5}", 'tasks.yaml:2: gpus: "0.5" is not a whole number'),
    ],
)
def test_a_bad_task_file_is_told_where_and_why(read, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,T4\na,1h", "has no runtimes. Add a column for each GPU type"),
        ("name,runtime_T4,aftr\na,1h,", 'unknown column "aftr". Did you mean after'),
        ("name,runtime_T4\na,1h\nb,soon", 'tasks.csv:3: runtime_T4: "soon" is not a duration'),
        ("name,hours_T4\na,1\nTotal,1", "tasks.csv:3: name: this looks like a row of totals"),
        ("name;seconds_T4\na;1.200", 'tasks.csv:2: seconds_T4: "1.200" can be read in two ways'),
    ],
)
def test_a_bad_sheet_of_tasks_is_told_where_and_why(read, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read(text, "tasks.csv")
