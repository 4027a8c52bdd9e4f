"""Runs a benchmark on the code of an earlier commit, so that the baseline is measured in the same run."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def output_at(commit: str, script: Path, *arguments: str) -> str:
    """A relative `script` is that commit's own."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"This clone has no commit {commit}.")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        packages = {each.parents[1] for each in Path(folder).glob("**/elastrain*/__init__.py")}
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*sorted(packages), ROOT]))}
        command = [sys.executable, "-P", str(folder / script), *arguments]
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def rows_of(table: str) -> dict[str, list[str]]:
    """The cells of a Markdown table, by each row's first."""
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("|")][2:]
    return {label: cells for label, *cells in rows}
