"""What a shell or a notebook runs, and the variables that it gets beyond a job's."""

import shutil
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import Assignment
from elastrain_kit.job_folders import JobFolders
from elastrain_kit.notebook_path import notebook_path
from elastrain_runtime import interactive

LENT = Path("/elastrain/lent")
"""Where a container finds what the node lends it."""


def our_program(spec: JobSpec, name: str, *, needs_packages: bool = False) -> list[str]:
    """The command for one of `elastrain_runtime.interactive`. No file or variable of the job's affects it."""
    python, folder = sys.executable, Path(interactive.__file__).parent
    if spec.image:
        python, folder = spec.python or "python3", LENT / "elastrain_runtime/interactive"
    return [python, "-I", *([] if needs_packages else ["-S"]), str(folder / f"{name}.py")]


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def around(spec: JobSpec, command: list[str]) -> list[str]:
    match spec.interactive:
        case JobSpec.INTERACTIVE_SHELL:
            return [*our_program(spec, "terminal"), *command]
        case JobSpec.INTERACTIVE_NOTEBOOK:
            return [*our_program(spec, "notebook", needs_packages=True), spec.python or "python"]
    return command


def variables(assignment: Assignment, env: Mapping[str, str], folders: JobFolders) -> dict[str, str]:
    if not assignment.spec.interactive:
        return {}
    added = {"ELASTRAIN_RESIZE": "restart"}  # so that the hook only caps memory
    if assignment.spec.interactive == JobSpec.INTERACTIVE_NOTEBOOK:
        added["ELASTRAIN_NOTEBOOK_PATH"] = notebook_path(assignment.job_id, assignment.group_secret)
    if env.get("HOME") == str(scratch := folders.root / "home"):
        # People save files in their home too, so it is kept. Its caches and what was typed are not.
        added["HOME"] = str(folders.checkpoint / "home")
        added["XDG_CACHE_HOME"] = env.get("XDG_CACHE_HOME", str(scratch / ".cache"))
        added["HISTFILE"] = env.get("HISTFILE", str(scratch / ".bash_history"))
    return added
