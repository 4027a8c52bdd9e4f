import re

import pytest

from elastrain import InvalidInputError
from elastrain.base import job_spec
from elastrain.sdk.job_file import as_values, read_submission

EVERY_KEY = """\
name: café
command: python train.py --epochs 20   # a comment
workdir: .
requirements: requirements.txt
env: {WANDB_MODE: offline}
workers: 1..4
logical_workers: 8
resize: live
seed: 0
threads: 2
exact: false
gpus: 1
gpu_memory: 4GiB
gpu_types: [A100, H100]
data_workers: 0..8
priority: high
time_limit: 6h
retries: 2
after: [12]
checkpoint_interval: 5m
cpus: 6
memory: 8Gi
secrets: [PATH]
resumable: true
allow_cloud: yes
inputs: {model: job:41/out/model.keras}
tags: [paper, baseline]
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return job_spec.describe(read_submission(path, as_values(overrides)).spec)

    return read


def test_every_key_is_read(read):
    assert read(EVERY_KEY) == {
        "name": "café",
        "command": "python train.py --epochs 20",
        "requirements": "requirements.txt",
        "env": {"WANDB_MODE": "offline"},
        "workers": "1..4",
        "logical_workers": 8,
        "resize": "live",
        "seed": 0,
        "threads": 2,
        "exact": False,
        "gpus": 1,
        "gpu_memory": "4GiB",
        "gpu_types": ["A100", "H100"],
        "data_workers": "0..8",
        "priority": "high",
        "time_limit": "6h",
        "retries": 2,
        "after": ["12"],
        "checkpoint_interval": "5m",
        "cpus": 6,
        "memory": "8GiB",
        "secrets": ["PATH"],
        "resumable": True,
        "allow_cloud": True,
        "python": None,
        "image": None,
        "mounts": [],
        "inputs": {"model": "job:41/out/model.keras"},
        "tags": ["baseline", "paper"],
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_from_windows_reads_the_same(read, encoding):
    assert read(EVERY_KEY.replace("\n", "\r\n").encode(encoding)) == read(EVERY_KEY)


def test_only_the_command_is_required(read):
    job = read("command: [python, scripts/train.py]\nworkers: 2..6\nseed:\n")
    assert (job["name"], job["logical_workers"], job["seed"], job["exact"]) == ("train", 6, None, True)


def test_environment_values_stay_as_typed(read):
    job = read("command: env\nenv: {A: 1, B: true, C: no, D: 3.10, E: 010, F: }")
    assert job["env"] == {"A": "1", "B": "true", "C": "no", "D": "3.10", "E": "010", "F": ""}


def test_flags_override_keys_and_add_to_the_environment(read):
    job = read("command: env\nworkers: 2\nenv: {A: 1, B: 2}", workers="1..3", env=["B=x=y", "C="])
    assert (job["workers"], job["env"]) == ("1..3", {"A": "1", "B": "x=y", "C": ""})


def test_the_working_directory_is_relative_to_the_file(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "job.yaml").write_text("command: ls\nworkdir: code")
    assert read_submission(tmp_path / "job.yaml", {}).workdir == tmp_path / "code"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpu_memory: 16", 'job.yaml:2: gpu_memory: "16" has no unit. Write 16GiB or 16MiB.'),
        ("wrokers: 2", "job.yaml:2: wrokers: unknown key. Did you mean workers?"),
        ("workers: 4..1", "runs backwards"),
        ("workers: 0", "at least 1 worker"),
        ("workers: 5000", "job.yaml:2: workers: 5000 is out of range"),
        ("workers: 4\nlogical_workers: 2", "job.yaml:2: workers: 4 is more than the job can use"),
        ("threads: 1.5", "not a whole number"),
        ("seed: 99999999999", "more than the limit"),
        ("resize: sometimes", "not one of live, restart"),
        ("requirements: environment.yml", "is a conda file"),
        ("env: &itself [*itself]", "nests deeper"),
        ("a: &a " + "[" * 15 + "]" * 15 + "\nb: " + "[" * 15 + "*a" + "]" * 15, "nests deeper"),
        ("a: &a " + "x" * 100_000 + "\nb: [" + "*a," * 200 + "]", "expands to more than the limit of 16MiB"),
        ("env: {A: " + "x" * 140_000 + "}", "more than the limit of 128KiB"),
        ("workdir: nowhere", "is not a folder"),
        ("command: again", "given twice"),
        ("workers:\xa02\nseed: 1", "no-break spaces"),
        ("env:\n\tA: 1", "Indent with spaces"),
        ('name: "two\\nlines"', "use one line"),
        ("env: " + "[" * 5000, "nests deeper"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_place(read, line, message):
    with pytest.raises(InvalidInputError, match=re.escape(message)):
        read(f"command: ls\n{line}\n")


@pytest.mark.parametrize("content", [b"", b"just words", b"\x89PNG\r\n\x1a\n\x00\x00"])
def test_a_file_that_is_no_job_is_refused(read, content):
    with pytest.raises(InvalidInputError, match=r"job\.yaml"):
        read(content)


def test_an_alias_bomb_is_refused(read):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 12)]
    with pytest.raises(InvalidInputError, match="expands to more than"):
        read("\n".join(["l0: &l0 x", *levels]))
