"""Whether scripts that others wrote grow and keep their hash. It needs no cluster.

    python benchmarks/torch_scripts.py COMMANDS [--python PYTHON]

Each line of COMMANDS is a script's absolute path, with arguments for a run of 10 steps or more. It runs once
on one worker. Then it runs again: it grows, loses a worker, and is suspended if it can resume.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from elastrain_runtime.gpu_check.stand_in import Failure, JobOptions, StandInJob


def outcome(command: list[str], options: JobOptions, folder: Path) -> str:
    with StandInJob(folder / "calm", command, options) as job:
        calm = job.run()
    if not calm.get("weights_sha256"):
        return "ran plainly"
    actions = {2: StandInJob.grow, 5: StandInJob.kill} if calm["worker_limit"] > 1 else {}
    if calm["resumable"] and not calm["inexact_resume_reason"]:
        actions[7] = StandInJob.suspend
    with StandInJob(folder / "disturbed", command, options) as job:
        disturbed = job.run(actions)
        findings = [
            "grew" if job.resizes else calm["single_worker_reason"],
            "resumed" if "resuming at step" in job.log else calm["inexact_resume_reason"],
            "the same hash" if disturbed["weights_sha256"] == calm["weights_sha256"] else "ANOTHER HASH",
        ]
    return "; ".join(filter(None, findings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commands", type=Path)
    parser.add_argument("--python", default=sys.executable)
    args = parser.parse_args()
    for line in args.commands.read_text().splitlines():
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = outcome(shlex.split(line), JobOptions(python=args.python), Path(folder))
            except Failure as failure:
                found = f"FAILED: {failure}"
        print(f"{line}\n  {found}", flush=True)


if __name__ == "__main__":
    main()
