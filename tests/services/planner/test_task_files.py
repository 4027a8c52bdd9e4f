import pytest

from elastrain.base.errors import InvalidInputError
from elastrain_planner.files.tasks import read_tasks
from elastrain_planner.model import Billing, Order, Quota, SpotRisk, Task

TASKS = (Task("prepare data", {"T4": 5400}), Task("train", {"T4": 9000, "V100": 1800}, 2, ("prepare data",)))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text: str, name: str = "tasks.yaml") -> Order:
        (tmp_path / name).write_bytes(text.encode())
        return read_tasks((tmp_path / name).relative_to(tmp_path))

    return read


def test_every_key_of_a_task_file(read):
    text = """
deadline: 8h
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
"""
    assert read(text) == Order(
        tasks=(
            Task("no", {"T4": 5400}, command=("/bin/sh", "-c", "python a.py > log")),
            Task("010", {"V100": 1800}, 2, ("no",), ("python", "b.py")),
        ),
        vm_types=(),
        deadline=8 * 3600,
        budget=1200.5,
        billing=Billing.HOURLY,
        boot_time=90,
        quotas=(Quota(8, counts_gpus=True, region="east", gpu_type="V100"), Quota(20)),
        spot_risk=SpotRisk(checkpoint_interval=300),
        regions=("east", "west"),
    )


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
