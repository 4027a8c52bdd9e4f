"""Keeps what this Elastrain stores as a fixture in tests/formats/, which every later release must open.

python scripts/make_format_fixture.py

Run it whenever the database's revision or the checkpoint's format has changed.
"""

import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import elastrain

FORMATS = Path(__file__).parent.parent / "tests/formats"
KEPT = ("elastrain.db", "blobs/users", "blobs/jobs", "logs", "signing-key", "admin-token", "node/instance")
PAUSE_AT_STEP = 17
JOB_FIELDS = ("id", "name", "user", "state", "exit_code", "step", "seed", "submitted_at", "ended_at")


def machine() -> list[str]:
    """Where all of this is the same, so are a job's bits."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next(line.split()[2:] for line in lines if line.startswith(("flags", "Features")))
    vector_flags = ("sse", "ssse", "avx", "amx", "fma", "f16c", "asimd", "sve", "bf16", "i8mm")
    versions = [importlib.metadata.version(name) for name in ("tensorflow", "keras", "numpy")]
    return [*versions, platform.machine(), *sorted(flag for flag in flags if flag.startswith(vector_flags))]


def run(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "elastrain", *arguments], check=True)


def fill(admin: elastrain.Client, workdir: Path) -> dict[str, object]:
    """Returns what a later release must find."""
    token = admin.add_user("alice", quota=3, weight=2)
    with elastrain.Client(admin.address, token) as alice:
        done = alice.submit("echo héllo; echo made > result.txt", workdir=workdir, name="done")
        failed = alice.submit("echo sorry >&2; exit 3", workdir=workdir, name="failed")
        alice.submit("true", workdir=workdir, name="waiting", gpu_types="H100", priority="low")
        keys = {"workdir": workdir, "seed": 5, "logical_workers": 2}
        paused = alice.submit("python train.py", name="paused", **keys)
        reference = alice.submit("HOLD= python train.py", name="undisturbed", **keys)
        while (status := paused.status()).step < PAUSE_AT_STEP and not status.ended:
            time.sleep(0.1)
        assert paused.pause().state == "paused"
        assert [job.wait().exit_code for job in (done, failed, reference)] == [0, 3, 0]
        return {
            "release": elastrain.__version__,
            "machine": machine(),
            "token": token,
            "jobs": [{name: getattr(job, name) for name in JOB_FIELDS} for job in alice.jobs()],
            "events": [event.message for event in alice.events(done.id)],
            "weights_sha256": reference.status().weights_sha256,
        }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home, workdir = Path(scratch, "home"), Path(scratch, "work")
        for name in [name for name in os.environ if name.startswith(("ELASTRAIN_", "OTEL_"))]:
            del os.environ[name]
        os.environ.update(ELASTRAIN_HOME=str(home), HOLD="1")
        workdir.mkdir()
        shutil.copy(FORMATS / "train.py", workdir)
        run(
            "up", "--detach", "--port=0", "--slots=2", "--slot-memory=2GiB", "--no-nats", "--inherit-env=HOLD"
        )
        try:
            with elastrain.Client() as admin:
                expected = fill(admin, workdir) | {"address": admin.address}
            login = (home / "login.json").read_bytes()
        finally:
            run("down")

        with contextlib.closing(sqlite3.connect(home / "cluster/elastrain.db")) as database:
            (revision,) = database.execute("SELECT version_num FROM alembic_version").fetchone()
            job, digest = database.execute("SELECT job_id, manifest_digest FROM checkpoints").fetchone()
            database.execute("VACUUM")
        manifest = json.loads((home / f"cluster/blobs/jobs/{job}/{digest}").read_bytes())
        fixture = FORMATS / f"database-{revision}-checkpoint-{manifest['format']}"
        if fixture.exists():
            sys.exit(f"{fixture} exists, and a released fixture must never change.")
        for name in KEPT:
            source, target = home / "cluster" / name, fixture / "home/cluster" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
        (fixture / "home/login.json").write_bytes(login)
        (fixture / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")
        if revision != "0001":  # which had no backups
            run("backup", str(fixture / "backup.tar"))
            shutil.copy(home / "secrets-key", fixture / "home")
            subprocess.run(["gzip", "--no-name", fixture / "backup.tar"], check=True)
    print(f"Wrote {fixture}. Its tokens and its key belong to no cluster.")


if __name__ == "__main__":
    main()
