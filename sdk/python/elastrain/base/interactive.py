"""What sets the spec of a shell or a notebook apart."""

from collections.abc import Iterator

from elastrain.v1.job_pb2 import JobSpec

KINDS = {"shell": JobSpec.INTERACTIVE_SHELL, "notebook": JobSpec.INTERACTIVE_NOTEBOOK}
KEYS_OF_A_SCRIPT = (
    "name", "command", "workers", "logical_workers", "data_workers", "resize", "seed", "exact", "retries",
    "after", "resumable",
)  # fmt: skip
"""They are left out of a job file, so that `shell job.yaml` gives a shell where that job would run."""

_COMMANDS = {"shell": ["bash"], "notebook": ["jupyter", "lab"]}


def kind_of(spec: JobSpec) -> str:
    return next((name for name, value in KINDS.items() if value == spec.interactive), "")


def fill_in(spec: JobSpec) -> None:
    if not (kind := kind_of(spec)):
        return
    spec.display_name = spec.display_name or kind
    spec.resumable = True  # so that its working directory comes back after a pause
    spec.exact = False  # so that it may come back on another type of device
    if not (spec.argv or spec.shell_command):
        spec.argv[:] = _COMMANDS[kind]


def problems(spec: JobSpec) -> Iterator[tuple[str, str]]:
    if not (kind := kind_of(spec)):
        if spec.interactive:
            yield "interactive", "this version of Elastrain does not know the value."
        return
    if kind == "notebook" and spec.argv != _COMMANDS[kind]:
        yield "command", "a notebook runs JupyterLab, and takes none."
    if spec.max_workers > 1:
        yield "workers", f"a {kind} has one. For more devices, use gpus."
    for key, is_given in [
        ("resize", spec.resize_mode == JobSpec.RESIZE_MODE_RESTART),
        ("data_workers", spec.max_data_workers),
        ("retries", spec.retries),
    ]:
        if is_given:
            yield key, f"it does not go with a {kind}, whose programs run once, as you start them."
    if spec.auto_gpu_memory:
        yield "gpu_memory", f"auto would restart the {kind} to change its share. Give a size, such as 4GiB."
