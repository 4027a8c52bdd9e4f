"""The local provider's commands: `python local_vm.py FOLDER launch|list|release`.

A VM is a folder, a real node daemon with one CPU slot for each GPU, and a process that is its shutdown timer.
It is listed for as long as its folder exists. `list` runs often, so this imports next to nothing.
"""

import os
import shutil
import sys
import time
from pathlib import Path


def launch(vm: Path) -> None:
    import subprocess

    vm.mkdir(mode=0o700)
    log = vm / "node.log"
    with log.open("w") as output:
        machine = subprocess.Popen(
            [sys.executable, "-P", __file__, str(vm.parent), "run"],
            env=os.environ | {"ELASTRAIN_HOME": str(vm)},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with log.open(errors="replace") as output:  # it stays readable when its folder has gone
        said = ""
        while " joined " not in said:
            has_ended = machine.poll() is not None
            said += output.read()
            if has_ended:
                sys.exit(said or "Its node daemon ended.")
            time.sleep(0.1)


def run(vm: Path) -> None:
    import subprocess

    join = [
        "join",
        os.environ["ELASTRAIN_ADDRESS"],
        "--name",
        vm.name,
        "--slots",
        os.environ["ELASTRAIN_GPUS"],
    ]
    daemon = subprocess.Popen([sys.executable, "-P", "-m", "elastrain", *join])
    try:
        daemon.wait(int(os.environ["ELASTRAIN_SHUTDOWN_AT"]) - time.time())
    except subprocess.TimeoutExpired:
        print("Its timer has run out.", flush=True)
    power_off(vm)


def power_off(vm: Path) -> None:
    """Ends the daemon, the timer and the workers, which would outlive their daemon."""
    import contextlib

    import psutil

    def is_inside(process: psutil.Process) -> bool:
        env = process.info["environ"] or {}
        is_worker = Path(env.get("ELASTRAIN_WORKER_DIR", "")).is_relative_to(vm)
        return is_worker or (env.get("ELASTRAIN_HOME"), env.get("ELASTRAIN_LEASE")) == (str(vm), vm.name)

    while True:
        inside = set()
        for process in filter(is_inside, psutil.process_iter(["environ"])):
            with contextlib.suppress(psutil.Error):
                inside |= {process, *process.children(recursive=True)}
        inside.discard(psutil.Process())
        alive = False
        for process in inside:
            with contextlib.suppress(psutil.Error):
                alive |= process.status() != psutil.STATUS_ZOMBIE
                process.kill()
        if not alive:
            break
        time.sleep(0.05)
    # First out of the list, since a job can leave files that cannot be removed.
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(vm.rename(vm.with_name(f".{vm.name}")), ignore_errors=True)


def main(folder: Path, command: str) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if command == "list":
        print(*(vm.name for vm in folder.glob("lease-*")), sep="\n")
    else:
        {"launch": launch, "run": run, "release": power_off}[command](folder / os.environ["ELASTRAIN_LEASE"])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
