"""Random faults, two at once, while a Keras job trains on CPU slots and other jobs come and go.

python benchmarks/chaos.py [--faults 500] [--clusters 3] [--seed 0]

The faults are shared out among clusters that run side by side, on PostgreSQL and SQLite by turns. After each
pair it checks that every job has started and ended, that none ran again without leave or over another run's
files, that no saved work or output is lost, that stale workers can write nothing, and that no device is
leaked. Each Keras job must end on the digest of an undisturbed run. It needs the tests' tools: `make quick`
fetches them.
"""

import argparse
import logging
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.faults import draw_pair
from tests.support.ordeal import Ordeal
from tests.support.rig import Rig


def torment(number: int, pairs: int, args: argparse.Namespace) -> Counter[str]:
    """What one cluster went through. If a check fails, the cluster stops there, and its logs are kept."""
    seed, on_postgres = args.seed + number, (args.seed + number) % 2 == 0
    rng, counts = random.Random(seed), Counter[str]()
    folder, began = Path(tempfile.mkdtemp(prefix=f"elastrain-chaos-{seed}-")), time.monotonic()
    try:
        with Rig(
            folder, on_postgres=on_postgres, node_timeout=args.node_timeout, patience=args.patience
        ) as rig:
            ordeal = Ordeal(rig, args.workers, seed)
            for count in range(1, pairs + 1):
                first, second = draw_pair(rng, on_postgres)
                progress = f"{time.monotonic() - began:4.0f} s  seed {seed}, pair {count} of {pairs}"
                print(f"{progress}: {first}, and {second}", file=sys.stderr, flush=True)
                ordeal.suffer(first, second)
                counts.update(f"faults: {fault.kind}" for fault in (first, second))
            if digests := ordeal.finish():
                assert digests[0] and digests[0] == digests[1], f"disturbed and undisturbed: {digests}"
                counts["Keras jobs that ended on the digest of an undisturbed run"] += 1
    except BaseException:  # pytest's failures are no Exception
        print(f"Seed {seed} failed. Its logs are in {folder}.\n{traceback.format_exc()}", file=sys.stderr)
        return counts + Counter({"clusters that FAILED": 1})
    for each in ordeal.witnesses:
        counts[
            "jobs that succeeded" if each.result else "jobs without a retry that were lost with their worker"
        ] += 1
        counts["jobs that started again, by a retry or a resume"] += len(each.noted("start")) > 1
    counts["stale workers whose writes were refused"] += ordeal.refused_workers
    shutil.rmtree(folder)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--clusters", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the first cluster; the others count on")
    parser.add_argument("--workers", type=int, default=2, choices=[0, 1, 2], help="of the Keras job; 0: none")
    parser.add_argument("--node-timeout", default="4s")
    parser.add_argument("--patience", type=float, default=180, help="the most seconds for any recovery")
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # the SDK tells of each outage
    began, pairs = time.monotonic(), range(-(-args.faults // 2))
    with ThreadPoolExecutor(args.clusters) as pool:
        runs = [pool.submit(torment, n, len(pairs[n :: args.clusters]), args) for n in range(args.clusters)]
    counts = sum((run.result() for run in runs), Counter[str]())
    for what, count in sorted(counts.items()):
        print(f"{count:5}  {what}")
    faults = sum(count for what, count in counts.items() if what.startswith("faults"))
    verdict = "FAILED after" if counts["clusters that FAILED"] else "held through"
    print(f"The invariants {verdict} {faults} faults, in {time.monotonic() - began:.0f} s.")
    sys.exit(counts["clusters that FAILED"])


if __name__ == "__main__":
    main()
