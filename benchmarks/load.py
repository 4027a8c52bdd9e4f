"""The control plane under load, on loopback.

python benchmarks/load.py [submits] [start] [scale] [short-jobs]
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import ELASTRAIN, WORKLOAD, cluster
from elastrain import Client
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.job_service_pb2_grpc import JobServiceStub

CLIENTS = 64
USERS = 20
GPUS_PER_NODE = 4
ONE_COMMIT_EACH = (
    "from elastrain_job_manager.store.database import Database; Database.most_changes_in_a_commit = 1; "
    "from elastrain.cli.main import main; main()"
)


class Services:
    def __init__(self, stack: contextlib.ExitStack, program: list[str], variables: dict[str, str]) -> None:
        self._stack, self._program = stack, program
        self.home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._env = os.environ | {"ELASTRAIN_HOME": str(self.home)} | variables
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.address = self._env["ELASTRAIN_ADDRESS"] = self.serve("job-manager", "--calls-per-second=100000")
        self.admin = stack.enter_context(Client(self.address, self.token("admin")))

    def token(self, kind: str) -> str:
        return (self.home / f"cluster/{kind}-token").read_text().strip()

    def start(self, name: str, command: list[str]) -> Path:
        with (log := self.home / f"{name}.log").open("w") as output:
            self.processes[name] = subprocess.Popen(command, env=self._env, stdout=output, stderr=output)
        self._stack.callback(self.processes[name].wait)
        self._stack.callback(self.processes[name].kill)
        return log

    def serve(self, name: str, *flags: str) -> str:
        log = self.start(name, [*self._program, "serve", name, "--listen=127.0.0.1:0", *flags])
        while "listens on " not in (said := log.read_text()):
            if self.processes[name].poll() is not None:
                sys.exit(said)
            time.sleep(0.05)
        return said.partition("listens on ")[2].split()[0].rstrip(".")


@contextlib.contextmanager
def services(program: list[str] | None = None, **variables: str) -> Iterator[Services]:
    with contextlib.ExitStack() as stack:
        yield Services(stack, program or [ELASTRAIN], variables)


async def submit_for(address: str, tokens: list[str], seconds: float) -> int:
    """Each client has a connection of its own, and waits for one answer before its next submit."""

    async def client(token: str) -> int:
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(address, options) as channel:
            create, count = JobServiceStub(channel).CreateJob, 0
            while time.monotonic() < deadline:
                request = pb.CreateJobRequest(
                    job={"spec": {"argv": ["true"]}}, request_id=os.urandom(16).hex()
                )
                await create(request, metadata=[("authorization", f"Bearer {token}")])
                count += 1
            return count

    deadline = time.monotonic() + seconds
    return sum(await asyncio.gather(*map(client, tokens)))


def submits() -> None:
    def rate(program: list[str] | None, **variables: str) -> float:
        with services(program, **variables) as running:
            tokens = [running.admin.add_user(f"user{number}") for number in range(CLIENTS)]
            began = time.monotonic()
            count = asyncio.run(submit_for(running.address, tokens, 5))
            seconds = time.monotonic() - began
            assert running.admin.jobs(limit=1)[0].id == str(count)
            return count / seconds

    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/slow_disk.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, WORKLOAD / "slow_disk.c", "-ldl"], check=True
        )
        alone = rate([sys.executable, "-c", ONE_COMMIT_EACH], LD_PRELOAD=library)
        together = rate(None, LD_PRELOAD=library)
    print(f"Submits a second from {CLIENTS} clients, with 5 ms added to each fsync: {together:.0f}")
    print(f"  with one commit for each: {alone:.0f}. Ratio: {together / alone:.1f}")
    print(f"  on this disk as it is: {rate(None):.0f}")


def start() -> None:
    def started_after(launch: Callable[[], bytes]) -> float:
        began = time.time()
        return float(launch()) - began

    command = ["date", "+%s.%N"]
    with cluster(slots=4) as client, tempfile.TemporaryDirectory() as folder:

        def through_the_cluster() -> bytes:
            return b"".join(client.submit(command, workdir=folder).logs(follow=True))

        pairs = [
            (started_after(lambda: subprocess.check_output(command)), started_after(through_the_cluster))
            for _ in range(20)
        ]
    direct, submitted = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"Submit to a running process: {submitted * 1000:.0f} ms, against {direct * 1000:.0f} ms directly")


def short_jobs() -> None:
    count = 200
    began = time.monotonic()
    subprocess.run(["xargs", "-n1", "-P4", "sleep"], input=b"1\n" * count, check=True)
    baseline = time.monotonic() - began
    with cluster(slots=4) as client, tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        jobs = [client.submit(["sleep", "1"], workdir=folder) for _ in range(count)]
        assert all(job.wait().state == "succeeded" for job in reversed(jobs))
        seconds = time.monotonic() - began
    print(f"{count} one-second jobs on 4 slots: {seconds:.1f} s")
    print(f"  xargs -P 4: {baseline:.1f} s. Ratio: {seconds / baseline:.2f}")


def _at_scale(nodes: int, jobs: int, seconds: float) -> dict[str, float]:
    with services() as running:
        admin = running.admin
        for number in range(USERS):
            with Client(running.address, admin.add_user(f"user{number}")) as user:
                user.submit_sweep({"n": range(jobs // USERS)}, "true", workdir=WORKLOAD)
        fleet = [
            WORKLOAD / "simulated_nodes.py",
            running.address,
            running.home / "cluster/join-token",
            nodes,
            GPUS_PER_NODE,
        ]
        fleet_log = running.start("nodes", [sys.executable, *map(str, fleet)])
        while len(admin.nodes()) < nodes:
            time.sleep(0.5)
        running.serve("gpu-expander", "--mem-controller", running.serve("mem-controller"))
        while (
            admin.job(jobs // USERS * (USERS - 1) + nodes * GPUS_PER_NODE // USERS).status().state == "queued"
        ):
            time.sleep(0.5)
        time.sleep(10)

        calls = {
            "status": lambda: admin.job(random.randint(1, jobs)).status(),
            "page": lambda: admin.jobs(limit=100),
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for name, call in calls.items():
                time.sleep(0.05)
                began = time.perf_counter()
                call()
                times[name].append((time.perf_counter() - began) * 1000)
        assert running.processes["nodes"].poll() is None, fleet_log.read_text()[-2000:]
        parts = [process for name, process in running.processes.items() if name != "nodes"]
        events = admin.events()
        return {
            **{f"{name}, median ms": statistics.median(each) for name, each in times.items()},
            **{f"{name}, p95 ms": statistics.quantiles(each, n=20)[-1] for name, each in times.items()},
            "services' memory, MB": sum(psutil.Process(each.pid).memory_info().rss for each in parts) / 1e6,
            "nodes' repeated calls": len(fleet_log.read_text().splitlines()),
            "jobs ended": sum(event.type == "job_ended" for event in events),
            "nodes declared lost": sum(event.type == "node_lost" for event in events),
        }


def scale() -> None:
    small, large = _at_scale(50, 1000, 15), _at_scale(500, 10_000, 35)
    print(f"{'':<24}{'50 nodes':>12}{'500 nodes':>12}{'ratio':>8}")
    for name, value in small.items():
        print(
            f"{name:<24}{value:>12.1f}{large[name]:>12.1f}"
            + (f"{large[name] / value:>8.2f}" if value else "")
        )


def main() -> None:
    cases = {"submits": submits, "start": start, "scale": scale, "short-jobs": short_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    for name in parser.parse_args().cases or cases:
        cases[name]()


if __name__ == "__main__":
    main()
