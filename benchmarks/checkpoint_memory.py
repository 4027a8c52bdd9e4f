"""The memory that checkpoints need beside a state of 1 GB, all of which each step writes.

It is the chief's peak of live memory while it saves checkpoints, less that of the same job without any. Both
hand freed memory back at once, or the allocator's spare room would hide a copy.

    python benchmarks/checkpoint_memory.py
"""

import re
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import WORKLOAD, Commits, cluster, wait_for
from elastrain import Client

SECONDS = 25


def peak_bytes(client: Client, checkpoint_interval: str) -> tuple[int, int]:
    """Also the size of the state."""
    commits = Commits()
    job = client.submit(
        ["python", "large_state.py", str(commits.path)],
        workdir=WORKLOAD,
        checkpoint_interval=checkpoint_interval,
        env={"TF_CPU_ALLOCATOR_USE_BFC": "false", "MALLOC_MMAP_THRESHOLD_": 2**20},
    )
    commits.await_more(job, 3)
    process, began = Path(f"/proc/{job.status().workers[0].pid}"), time.monotonic()
    (process / "clear_refs").write_text("5")  # the kernel forgets the peak so far
    wait_for(job, lambda: time.monotonic() - began > SECONDS)
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())
    job.cancel()
    (state,) = re.findall(rb"state: (\d+)", b"".join(job.logs()))
    return int(kib) * 1024, int(state)


def main() -> None:
    with cluster(slots=1) as client:
        (without, state), (saving, _) = peak_bytes(client, "1h"), peak_bytes(client, "2s")
    print(f"A peak of {saving / 1e9:.2f} GB with checkpoints, and {without / 1e9:.2f} GB without")
    print(f"That is {(saving - without) / state:.2f} copies of the state of {state / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
