"""Random faults, one after another, while a Keras job trains on CPU slots and other jobs are submitted.

python benchmarks/chaos.py [--faults 200] [--seed 0] [--sqlite]

After each fault it checks that no acknowledged job is lost, that no stale worker's write was accepted, and
that no device is leaked or was given twice. The job must end on the digest of an undisturbed run. It needs
the tests' tools: `make quick` fetches them.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.ordeal import FAULTS, Ordeal
from tests.support.rig import NODES, Rig


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2, choices=[1, 2])
    parser.add_argument("--sqlite", action="store_true", help="in place of PostgreSQL")
    parser.add_argument("--node-timeout", default="10s")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    kinds = [fault for fault in FAULTS if not (args.sqlite and "postgres" in fault)]
    plan = [(rng.choice(kinds), rng.choice(NODES)) for _ in range(args.faults)]

    folder, began = Path(tempfile.mkdtemp(prefix="elastrain-chaos-")), time.monotonic()
    print(f"The services' logs are in {folder}, and stay there if a check fails.", file=sys.stderr)
    with Rig(folder, on_postgres=not args.sqlite, node_timeout=args.node_timeout, patience=900) as rig:
        ordeal = Ordeal(rig, args.workers, args.seed)
        for number, (fault, node) in enumerate(plan, 1):
            print(f"{time.monotonic() - began:5.0f} s  {number}: {fault}", file=sys.stderr, flush=True)
            ordeal.suffer(fault, node)
        disturbed, undisturbed = ordeal.finish()
        steps = ordeal.training.status().step

    for fault, count in sorted(Counter(fault for fault, _ in plan).items()):
        print(f"{count:4}  {fault}")
    print(f"All {len(ordeal.acknowledged)} acknowledged jobs succeeded, in {time.monotonic() - began:.0f} s.")
    print(
        f"Writes with the token of a stale worker were refused {ordeal.refused_workers} times out of as many."
    )
    print(f"At step {steps}:\ndisturbed    {disturbed}\nundisturbed  {undisturbed}")
    if not disturbed or disturbed != undisturbed:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
