"""Gives the real commands an input past each documented limit, under a cap on memory and CPU time.

python benchmarks/limits.py [WORD]

Each must be refused with a message that names the limit. The baseline is a small valid input to the same
command. With a WORD, only the cases that have it in their names are tried. It also times the listing of
folders up to the upload's limit.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import ELASTRAIN, cluster

MEMORY_CAP_BYTES = 768 * 2**20
CPU_CAP_SECONDS = 10
MIB = 2**20

PRICE_HEADER = "InstanceType,AcceleratorName,AcceleratorCount,Price\n"
TASK = "- {name: a, runtime: {T4: 1h}}\n"
USUAL_FILES = {
    "tasks.yaml": f"tasks:\n{TASK}",
    "vms.csv": f"{PRICE_HEADER}g,T4,1,1\n",
    "job.yaml": "command: ls",
}

CHECK = [ELASTRAIN, "submit", "--dry-run", "job.yaml"]
SUBMIT = [ELASTRAIN, "submit", "job.yaml"]
RUN = [ELASTRAIN, "run", "job.yaml"]
PLAN = [ELASTRAIN, "plan", "tasks.yaml", "--prices", "vms.csv", "--algorithm", "greedy"]
CALL = [sys.executable, str(Path(__file__).parent / "workload/raw_calls.py")]
USAGE = [ELASTRAIN, "usage"]
BASELINES = [CHECK, SUBMIT, RUN, USAGE, PLAN, CALL]

Content = str | int | Callable[[], str]
"""A number is the size of a sparse file."""


@dataclass(frozen=True)
class Case:
    name: str
    command: Sequence[str]  # one of the baselines
    arguments: Sequence[str]
    message: str
    files: Mapping[str, Content] = field(default_factory=dict)
    as_user: bool = False


def job_cases() -> Iterator[Case]:
    def job_file(name: str, message: str, text: Content) -> Case:
        return Case(f"job file: {name}", CHECK, [], message, {"job.yaml": text})

    levels = "".join(f"l{n}: &l{n} [{f'*l{n - 1},' * 10}]\n" for n in range(1, 30))
    yield job_file("100 GiB", "limit of 1MiB", 100 * 2**30)
    yield job_file("500,000 levels", "limit of 20 levels", "env: " + "[" * 500_000)
    yield job_file("10^29 values by aliases", "limit of 200,000 values", f"l0: &l0 x\n{levels}")
    yield job_file("300,000 values", "limit of 200,000 values", f"after: [{'1,' * 300_000}]")
    yield job_file(
        "a long text, 100,000 times", "limit of 16MiB", f"command: [&a {'x' * 400_000}{', *a' * 100_000}]"
    )
    yield job_file("a command of 900 KB", "limit of 128KiB", f"command: {'x ' * 450_000}")
    yield job_file("a name of 101 characters", "100 characters", f"command: ls\nname: {'x' * 101}")
    for flag, value, message in [
        ("workers", "1025", "to 1024"),
        ("logical-workers", "1025", "to 1024"),
        ("data-workers", "1025", "to 1024"),
        ("threads", "1025", "to 1024"),
        ("cpus", "4097", "to 4096"),
        ("gpus", "65", "to 64"),
        ("retries", "101", "to 100"),
        ("time-limit", "3651d", "to 3650d"),
    ]:
        yield Case(f"--{flag} {value}", CHECK, [f"--{flag}={value}"], message)
    yield Case("sweep: 10^15 values", CHECK, ["--sweep=i=1..1000000000000000"], "limit of 1000")
    yield Case("sweep: 10^30 jobs", CHECK, [f"--sweep={name}=1..1000" for name in "abcdefghij"], "to 1000")
    yield Case("sweep: a long value", CHECK, [f"--sweep=v={'x' * 100_000}"], "limit of 4096")
    places = {"job.yaml": f"command: echo {'{v} ' * 30_000}"}
    yield Case("sweep: 30,000 places", CHECK, ["--sweep=v=1..1000"], "limit of 100 places", places)
    yield Case("upload: one byte too many", CHECK, [], "limit of 1GiB", {"data": 2**30 + 1})
    yield Case("upload: 1 TiB", CHECK, [], "limit of 1GiB", {"data": 2**40})
    yield Case(
        "upload: 60,000 files", CHECK, [], "limit of 50,000", dict.fromkeys(map(str, range(60_000)), "")
    )
    yield Case("ignore file: 100 GiB", CHECK, [], "limit of 1MiB", {".gitignore": 100 * 2**30})
    yield Case(
        "ignore file: 300,000 patterns", CHECK, [], "limit of 10,000", {".gitignore": "a*\n" * 300_000}
    )


def planner_cases() -> Iterator[Case]:
    def tasks(name: str, message: str, text: Content) -> Case:
        return Case(f"tasks: {name}", PLAN, [], message, {"tasks.yaml": text})

    def prices(name: str, message: str, rows: Callable[[], str]) -> Case:
        return Case(f"prices: {name}", PLAN, [], message, {"vms.csv": lambda: PRICE_HEADER + rows()})

    def many(count: int, more: str = "") -> str:
        return "".join(f"- {{name: t{n}, runtime: {{T4: 1h}}{more}}}\n" for n in range(count))

    first = f"- {{name: a, runtime: {{T4: 1h}}, after: &all [{','.join(f't{n}' for n in range(400))}]}}\n"
    yield tasks("100 GiB", "limit of 1MiB", 100 * 2**30)
    yield tasks("20,000", "limit is 5000", f"tasks:\n{many(20_000)}")
    yield tasks("160,000 names in after", "limit is 100000", f"tasks:\n{first}{many(400, ', after: *all')}")
    yield tasks("101 quotas", "limit is 100", f"quotas: [{'{max_vms: 1},' * 101}]\ntasks:\n{TASK}")
    yield tasks("a deadline of 367 days", "366 days", f"deadline: 367d\ntasks:\n{TASK}")
    yield Case("plan --time-limit 11m", PLAN, ["--time-limit=11m"], "at most 10m")
    yield Case("prices: 100 GiB", PLAN, [], "limit of 64MiB", {"vms.csv": 100 * 2**30})
    yield prices("7 million lines", "limit of 500,000 lines", lambda: "g,T4,1,1\n" * 7_000_000)
    yield prices("60 million cells", "limit of 5,000,000 cells", lambda: "," * 60 * MIB)
    yield prices("100,001 offers", "100000", lambda: "".join(f"g{n},T4,1,1\n" for n in range(100_001)))
    offers = "".join(f"g{n},X{n // 50},{n % 50 + 1},{n + 1}\n" for n in range(600))
    anywhere = f"tasks:\n- {{name: a, runtime: {{{', '.join(f'X{n}: 1h' for n in range(12))}}}}}"
    yield Case(
        "prices: 600 kinds of VM", PLAN, [], "500", {"vms.csv": PRICE_HEADER + offers, "tasks.yaml": anywhere}
    )
    yield prices("a VM with 65 GPUs", "64", lambda: "g,T4,65,1\n")


def cluster_cases() -> Iterator[Case]:
    includes = {f"r{n}.txt": f"-r r{n + 1}.txt" for n in range(200)}
    yield Case("requirements: 2 MiB", RUN, ["--requirements=r.txt"], "limit of 1MiB", {"r.txt": "#\n" * MIB})
    yield Case("requirements: 200 files", RUN, ["--requirements=r0.txt"], "100", includes)
    yield Case("a request id of 129 characters", SUBMIT, [f"--request-id={'x' * 129}"], "128 characters")
    yield Case("a user's jobs", SUBMIT, ["--sweep=i=1..1000"], "limit is 10", as_user=True)
    yield Case("a user's storage", SUBMIT, [], "limit", {"data": 500 * MIB}, as_user=True)
    yield Case("usage: 2,000 days", USAGE, ["--since=2000d", "--by=day"], "1000")
    yield Case("gRPC: a message of 65 MiB", CALL, ["message"], "larger than max")
    yield Case("gRPC: a spec of 30 MiB", CALL, ["spec"], "limit of 128KiB")
    yield Case("gRPC: a sweep of a million jobs", CALL, ["sweep"], "to 1000")
    yield Case("HTTP: a body of 1 MiB", CALL, ["body"], "262144")
    yield Case("HTTP: 100,000 levels", CALL, ["nesting"], "INVALID_ARGUMENT")
    yield Case("a user's calls, 200 at once", CALL, ["rate"], "second", as_user=True)


@dataclass(frozen=True)
class Outcome:
    code: int
    said: str
    cpu_seconds: float
    """The command's, and the cluster's meanwhile."""
    peak_bytes: int


def attempt(case: Case, server: psutil.Process, token: str) -> Outcome:
    caps = ["prlimit", f"--data={MEMORY_CAP_BYTES}", f"--cpu={CPU_CAP_SECONDS}"]
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("r") as peak:
        for name, content in {**USUAL_FILES, **case.files}.items():
            with Path(folder, name).open("w") as file:
                if isinstance(content, int):
                    file.truncate(content)
                else:
                    file.write(content if isinstance(content, str) else content())
        env = (
            os.environ | {"OPENBLAS_NUM_THREADS": "1"} | ({"ELASTRAIN_TOKEN": token} if case.as_user else {})
        )
        before = cpu_seconds_so_far(server)
        # A child's peak starts at its parent's size, so a small parent has to measure it.
        measuring = [sys.executable, "-S", "-c", MEASURE_PEAK, peak.name]
        result = subprocess.run(
            [*measuring, *caps, *case.command, *case.arguments],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
        )
        spent = cpu_seconds_so_far(server) - before
        return Outcome(result.returncode, result.stdout + result.stderr, spent, int(peak.read()) * 1024)


MEASURE_PEAK = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[2], sys.argv[2:]), 0)
open(sys.argv[1], "w").write(str(usage.ru_maxrss))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def cpu_seconds_so_far(server: psutil.Process) -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + sum(server.cpu_times()[:2])


def try_limits(word: str) -> bool:
    cases = [case for case in [*job_cases(), *planner_cases(), *cluster_cases()] if word in case.name]
    os.environ |= {"ELASTRAIN_JOBS_PER_USER": "10", "ELASTRAIN_STORAGE_PER_USER": "5MiB"}
    os.environ |= {"ELASTRAIN_CALLS_PER_SECOND": "5"}
    failed, rows = 0, []
    with cluster(slots=1) as client:
        record = Path(os.environ["ELASTRAIN_HOME"], "cluster/up/cluster.json")
        server, token = psutil.Process(json.loads(record.read_text())["pid"]), client.add_user("ann")
        baselines = {}
        for command in (each for each in BASELINES if any(case.command == each for case in cases)):
            *_, baseline = (attempt(Case("", command, [], ""), server, token) for _ in range(2))
            if baseline.code:
                sys.exit(f"The baseline {command} failed: {baseline.said}")
            baselines[tuple(command)] = baseline
        print(f"{'':<40} {'CPU':>7} {'ratio':>6} {'peak':>8} {'ratio':>6}")
        for case in cases:
            got, baseline = attempt(case, server, token), baselines[tuple(case.command)]
            is_refused = got.code in (1, 2) and case.message in got.said and len(got.said) < 2000
            failed += not is_refused
            rows.append((got.cpu_seconds, got.peak_bytes))
            print(
                f"{case.name:<40} {got.cpu_seconds:6.2f}s {got.cpu_seconds / baseline.cpu_seconds:6.1f} "
                f"{got.peak_bytes / 1e6:5.0f} MB {got.peak_bytes / baseline.peak_bytes:6.1f}"
                + ("" if is_refused else f"  NOT REFUSED (exit {got.code}): {got.said[-300:]!r}"),
                flush=True,
            )
        status = Path(f"/proc/{server.pid}/status").read_text()
    seconds, peak = map(max, zip(*rows, strict=True))
    print(
        f"{len(cases) - failed} of {len(cases)} refused. At most {seconds:.1f} s of CPU, {peak / 1e6:.0f} MB."
    )
    print(f"The cluster's own peak: {int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e6:.0f} MB.")
    return not failed


def time_listing() -> None:
    from elastrain.sdk.files.upload import select_upload

    with tempfile.TemporaryDirectory() as folder:
        for count in (12_500, 25_000, 50_000):
            for number in range(count):
                Path(folder, f"{number}.txt").write_text("x")
            began = time.process_time()
            select_upload(Path(folder))
            seconds = time.process_time() - began
            print(f"Listing {count:,} files: {seconds:.2f} s of CPU, {seconds / count * 1e6:.0f} us for each")


if __name__ == "__main__":
    all_refused = try_limits("".join(sys.argv[1:2]))
    if len(sys.argv) == 1:
        time_listing()
    sys.exit(0 if all_refused else 1)
