"""From a user's submit to their running process, with isolation and without, on two clusters by turns.

python benchmarks/isolation.py [--ordinary] [--rounds N]
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from elastrain import Client
from tests.support import accounts


@contextlib.contextmanager
def user_of_a_cluster(flags: list[str], ordinary: bool) -> Iterator[Client]:
    program = [sys.executable, *([accounts.__file__, "ordinary"] if ordinary else ["-m", "elastrain"])]
    with tempfile.TemporaryDirectory() as home:
        if ordinary and os.geteuid() == 0:
            os.chown(home, accounts.ORDINARY_ID, accounts.ORDINARY_ID)
        env = {name: value for name, value in os.environ.items() if not name.startswith("ELASTRAIN_")}
        env |= {"ELASTRAIN_HOME": home, "HOME": home}
        up = [*program, "up", "--detach", "--json", "--port=0", "--slots=2", *flags]
        address = json.loads(subprocess.check_output(up, env=env, stderr=subprocess.DEVNULL))["address"]
        try:
            with Client(address, Path(home, "cluster/admin-token").read_text()) as admin:
                assert not admin.nodes()[0].admins_only, "This machine cannot keep users apart."
                with Client(address, admin.add_user("alice")) as alice:
                    yield alice
        finally:
            subprocess.run([*program, "down", "--force"], env=env, check=True, capture_output=True)


def seconds_to_start(client: Client, folder: str) -> float:
    began = time.time()
    job = client.submit(["date", "+%s.%N"], workdir=folder)
    seconds = float(b"".join(job.logs(follow=True))) - began
    job.wait()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ordinary", action="store_true", help="As root: run the clusters without root.")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    with (
        user_of_a_cluster([], options.ordinary) as apart,
        user_of_a_cluster(["--no-isolate-users"], options.ordinary) as together,
        tempfile.TemporaryDirectory() as folder,
    ):
        rounds = [
            [seconds_to_start(each, folder) for each in (apart, together)] for _ in range(options.rounds)
        ]
    isolated, plain = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"Submit to a running process, medians of {options.rounds} rounds")
    print(
        f"  {isolated * 1000:.0f} ms isolated, {plain * 1000:.0f} ms without. Ratio: {isolated / plain:.2f}"
    )


if __name__ == "__main__":
    main()
