"""Runs every check that needs a GPU, for each framework that is installed, and writes a report."""

import argparse
import json
import platform
import subprocess
import sys
import time
from pathlib import Path

from elastrain_runtime.core.collectives.offer import nccl_offer
from elastrain_runtime.gpu_check.checks import FRAMEWORKS, Checks, Skipped
from elastrain_runtime.gpu_check.stand_in import Failure


def cards() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):
        return []


def main() -> None:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", choices=[each.name for each in FRAMEWORKS], help="one framework")
    parser.add_argument(
        "--on-cpu", action="store_true", help="rehearse without a GPU, which proves nothing of one"
    )
    args = parser.parse_args()
    if not (found := [] if args.on_cpu else cards()) and not args.on_cpu:
        sys.exit("There is no GPU here: nvidia-smi lists none.")
    checks, rows = Checks(nccl_offer("127.0.0.1", bool(found), False), bool(found)), []
    for name, check in checks.all([each for each in FRAMEWORKS if args.only in (None, each.name)]):
        began = time.monotonic()
        try:
            result, detail = "ok", check()
        except (Skipped, Failure) as why:
            result, detail = "skipped" if isinstance(why, Skipped) else "failed", str(why)
        rows.append(
            {"name": name, "result": result, "detail": detail, "seconds": round(time.monotonic() - began, 1)}
        )
        print(f"{result:<8} {name}. {detail}", flush=True)
        report = {"format": 1, "cards": found, "python": platform.python_version(), "checks": rows}
        args.report.write_text(json.dumps(report, indent=2) + "\n")
    print(f"The report is in {args.report}.{'' if found else ' Nothing in it ran on a GPU.'}")
    if any(row["result"] == "failed" for row in rows) or not any(
        row["result"] == "ok" and "hash" in str(row["name"]) for row in rows
    ):
        sys.exit("A check failed, or no framework is installed.")


if __name__ == "__main__":
    main()
