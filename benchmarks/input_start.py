"""A job's start with an input of 1 GB that its node already has, against a job with no input.

python benchmarks/input_start.py [--files 10] [--starts 40]

The time is from the submit until the job's command runs.
"""

import argparse
import statistics
import tempfile
import time

from bench import cluster

from elastrain import Client


def seconds_to_start(client: Client, workdir: str, **keys: object) -> float:
    began = time.time()
    job = client.submit("date +%s.%N", workdir=workdir, **keys)
    assert job.wait().state == "succeeded", job.status().reason
    return float(b"".join(job.logs())) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10)
    parser.add_argument("--starts", type=int, default=40)
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as workdir,
        cluster(1) as admin,
        Client(admin.address, admin.add_user("ann")) as client,
    ):
        line = f"head -c {10**9} /dev/urandom | split -a 6 -b {10**9 // given.files}"
        maker = client.submit(line, workdir=workdir)
        maker.wait()
        print(f"first, with the fetch: {seconds_to_start(client, workdir, inputs={'data': maker}):.2f} s")
        pairs = [
            (seconds_to_start(client, workdir), seconds_to_start(client, workdir, inputs={"data": maker}))
            for _ in range(given.starts)
        ]
    none, cached = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{given.files} files: {cached * 1000:.0f} ms against {none * 1000:.0f} ms, ratio {cached / none:.2f}"
    )


if __name__ == "__main__":
    main()
