"""How soon a shell has its prompt, and what shells and a download cost others.

python benchmarks/interactive.py prompt [--pairs 20]
python benchmarks/interactive.py crowd [--shells 50] [--megabytes 1000]

`prompt` times the command on a terminal, against `run -- true`. `crowd` times `status`, as the command and as
a call, on an idle cluster and then while each shell is typed into twice a second and a download passes.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pexpect
from bench import ELASTRAIN, cluster

from elastrain import Client, Job

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.terminal import PROMPT, Terminal

SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
while True:
    with server.accept()[0] as caller:
        for _ in range(int(sys.argv[1])):
            caller.sendall(bytes(10**6))
"""
READER = """
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server:
    room, total = bytearray(2**20), 0
    while size := server.recv_into(room):
        total += size
assert total == int(sys.argv[2]) * 10**6, total
"""


@contextlib.contextmanager
def as_a_user(slots: int, *flags: str) -> Iterator[Client]:
    """In an empty folder. No limit on calls slows the timed ones."""
    with (
        tempfile.TemporaryDirectory() as workdir,
        contextlib.chdir(workdir),
        cluster(slots, "--calls-per-second=100000", *flags) as admin,
    ):
        os.environ.update(ELASTRAIN_ADDRESS=admin.address, ELASTRAIN_TOKEN=admin.add_user("ann"))
        try:
            with Client() as client:
                yield client
        finally:
            del os.environ["ELASTRAIN_ADDRESS"], os.environ["ELASTRAIN_TOKEN"]


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def command(*arguments: str) -> None:
    subprocess.run([ELASTRAIN, *arguments], check=True, capture_output=True)


def on_a_terminal(*arguments: str) -> Terminal:
    return Terminal([ELASTRAIN, *arguments])


def seconds_to(awaited: object, *arguments: str) -> float:
    began = time.perf_counter()
    with contextlib.closing(on_a_terminal(*arguments)) as child:
        child.expect(awaited)
        seconds = time.perf_counter() - began
        if awaited == PROMPT:
            child.sendline("exit")
            child.expect(pexpect.EOF)
        assert child.process.wait() == 0, child.before
    return seconds


def prompt(pairs: int) -> None:
    with as_a_user(1):
        times = [
            (seconds_to(pexpect.EOF, "run", "--", "true"), seconds_to(PROMPT, "shell"))
            for _ in range(pairs + 1)
        ]
    run, shell = map(statistics.median, zip(*times[1:], strict=True))
    print(f"shell: {shell * 1000:.0f} ms, run -- true: {run * 1000:.0f} ms, ratio {shell / run:.2f}")


def times_of_status(job: Job, goes_on: Callable[[], bool]) -> tuple[list[float], list[float]]:
    commands, calls = [], []
    while goes_on():
        commands.append(seconds_of(lambda: command("status", job.id)))
        for _ in range(10):
            calls.append(seconds_of(job.status))
            time.sleep(0.01)
    return commands, calls


def type_into(shells: list[Terminal], until: threading.Event, echoes: list[float]) -> None:
    while not until.is_set():
        began = time.monotonic()
        for place, shell in enumerate(shells):
            time.sleep(max(began + place / len(shells) / 2 - time.monotonic(), 0))
            shell.send("\r")
        for shell in shells:
            shell.expect(PROMPT)
        echoes.append(time.monotonic() - began)


def crowd(count: int, megabytes: int, downloads: int) -> None:
    with as_a_user(0, f"--cpus={count + 2}") as client, contextlib.ExitStack() as stack:
        maker = client.submit(f"head -c {megabytes}MB /dev/urandom > large", gpus=0)
        server = client.submit(["python", "-c", SERVER, str(megabytes)], gpus=0)
        assert maker.wait().state == "succeeded"
        forward = stack.enter_context(
            contextlib.closing(
                on_a_terminal("forward", server.id, next(server.logs(follow=True)).decode().strip())
            )
        )
        forward.expect(r"127.0.0.1:(\d+)\r")
        idle_until = time.monotonic() + 8
        idle = times_of_status(maker, lambda: time.monotonic() < idle_until)

        shells = []
        for _ in range(count):
            shells.append(stack.enter_context(contextlib.closing(on_a_terminal("shell", "--gpus=0"))))
            shells[-1].expect(PROMPT)
        stack.callback(client.cancel_jobs_of, "ann")
        is_over, rounds = threading.Event(), list[float]()
        typist = threading.Thread(target=type_into, args=[shells, is_over, rounds])
        typist.start()
        stack.callback(typist.join)
        stack.callback(is_over.set)

        def by_outputs() -> None:
            with tempfile.TemporaryDirectory() as folder:
                command("outputs", maker.id, folder)

        reader = [sys.executable, "-c", READER, forward.match[1], str(megabytes)]
        ways = {
            "no download": lambda: time.sleep(2),
            "outputs": by_outputs,
            "forward": functools.partial(subprocess.run, reader, check=True),
        }
        for name, download in ways.items():
            took: list[float] = []
            passing = threading.Thread(
                target=lambda d=download, t=took: t.extend(seconds_of(d) for _ in range(downloads))
            )
            passing.start()
            busy = times_of_status(maker, passing.is_alive)
            assert len(took) == downloads and typist.is_alive()
            print(f"{count} shells and {name}, in {statistics.median(took):.1f} s:")
            for what, before, during in zip(("command", "call"), idle, busy, strict=True):
                quiet, loaded = statistics.median(before), statistics.median(during)
                times = f"{loaded * 1000:.1f} ms against {quiet * 1000:.1f}"
                print(f"  status, as a {what}: {times}, ratio {loaded / quiet:.2f}")
        print(f"Each shell answered {len(rounds)} keys, one every {statistics.median(rounds):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["prompt", "crowd"])
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--shells", type=int, default=50)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--downloads", type=int, default=3)
    given = parser.parse_args()
    if given.what == "prompt":
        prompt(given.pairs)
    else:
        crowd(given.shells, given.megabytes, given.downloads)


if __name__ == "__main__":
    main()
