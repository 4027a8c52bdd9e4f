"""A worker's environment."""

import json
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from elastrain.base import job_spec
from elastrain.base.rpc.wire import join_address
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import Assignment
from elastrain_kit.job_folders import METRICS_FILE, JobFolders
from elastrain_node_daemon.devices.capacity import memory_bytes
from elastrain_node_daemon.launch import interactive
from elastrain_runtime import hook

_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Install(NamedTuple):
    """Where a worker sees the parts of the node's install that it needs."""

    programs: Path | None
    hook: Path
    packages: Path


_NODES_OWN = Install(
    Path(sys.executable).parent, Path(hook.__file__).parent, Path(sysconfig.get_path("purelib"))
)


def environment_of(
    assignment: Assignment,
    inherited: Mapping[str, str],
    folders: JobFolders,
    traceparent: str,
    packages: Path | None = None,
    install: Install = _NODES_OWN,
) -> dict[str, str]:
    """What it inherits, then defaults, then the job's own, then the fixed ones."""
    spec = assignment.spec
    env = dict(inherited)
    if install.programs:
        env["PATH"] = _prepend(str(install.programs), env.get("PATH", os.defpath))
    if packages:
        env |= {"PATH": _prepend(str(packages / "bin"), env["PATH"]), "VIRTUAL_ENV": str(packages)}
    if spec.python:
        env["PATH"] = _prepend(str(Path(spec.python).parent), env["PATH"])
    env["PYTHONUNBUFFERED"] = "1"
    if any(device.uuid for device in assignment.devices):
        env["NCCL_SET_THREAD_NAME"] = "1"  # which tells the freezer of a communicator
    env |= dict.fromkeys(_THREAD_VARIABLES, str(spec.threads))
    if job_spec.is_live(spec):
        env["PYTHONHASHSEED"] = str(spec.seed)
        if assignment.devices and not any(device.uuid for device in assignment.devices):
            # It keeps what is freed. malloc hands each large gradient back, and faults it in again.
            env |= _pooled_host_memory(memory_bytes())
        elif spec.exact:
            # With a workspace that follows the free memory, a cap would choose the kernels, and so the bits.
            env |= {"TF_CUDNN_WORKSPACE_LIMIT_IN_MB": "512", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    env = with_own_variables(env, spec)
    env |= {
        "PWD": str(folders.work),
        "CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in assignment.devices if device.uuid),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "ELASTRAIN_JOB_ID": assignment.job_id,
        "ELASTRAIN_OUTPUT_DIR": str(folders.output),
        "ELASTRAIN_CHECKPOINT_DIR": str(folders.checkpoint),
        "ELASTRAIN_METRICS_FILE": str(folders.root / METRICS_FILE),
        "ELASTRAIN_CHIEF": "1" if assignment.rank == 0 else "0",
        "ELASTRAIN_SEED": str(spec.seed),
    }
    if traceparent:
        env["TRACEPARENT"] = traceparent
    # This install's Python finds the hook by a .pth file, whatever the command does to PYTHONPATH. Other
    # Pythons find it only there.
    env["ELASTRAIN_HOOK_DIR"] = str(install.hook)
    env["ELASTRAIN_PACKAGES_DIR"] = str(install.packages)
    env["PYTHONPATH"] = _prepend(env["ELASTRAIN_HOOK_DIR"], env.get("PYTHONPATH", ""))
    env["ELASTRAIN_RESIZE"] = "live" if job_spec.is_live(spec) else "restart"
    env |= interactive.variables(assignment, env, folders)
    if assignment.cap_bytes:
        env.pop("TF_GPU_ALLOCATOR", None)  # cuda_malloc_async would turn the cap into a hint
        env |= cap_variables(assignment.cap_bytes, on_gpus=any(device.uuid for device in assignment.devices))
    if job_spec.is_live(spec):
        return env
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | env | _distributed_variables(assignment)


def with_own_variables(env: Mapping[str, str], spec: JobSpec) -> dict[str, str]:
    """In `PATH: ./bin:${PATH}`, the name stands for the value that it had. All other text stays as it is."""

    def expanded(name: str, value: str) -> str:
        itself = re.escape(name)
        return re.sub(rf"\$(?:\{{{itself}\}}|{itself}\b)", lambda _: env.get(name, ""), value)

    return {**env, **{name: expanded(name, value) for name, value in spec.env.items()}, **spec.secrets}


def cap_variables(cap_bytes: int, *, on_gpus: bool) -> dict[str, str]:
    """The hook caps a GPU's allocator. On a slot, TensorFlow is told to use the same kind for host memory."""
    return {"ELASTRAIN_MEMORY_CAP_BYTES": str(cap_bytes)} | (
        {} if on_gpus else _pooled_host_memory(cap_bytes)
    )


def _pooled_host_memory(limit_bytes: int) -> dict[str, str]:
    return {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(max(limit_bytes >> 20, 1))}


def _distributed_variables(assignment: Assignment) -> dict[str, str]:
    """TensorFlow's, and all that torchrun sets. A worker sees only its own devices, so it is a node."""
    addresses = [join_address(peer.host, peer.ports[0]) for peer in assignment.peers]
    return {
        "TF_CONFIG": json.dumps(
            {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": assignment.rank}}
        ),
        **dict.fromkeys(("RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK"), str(assignment.rank)),
        **dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(len(assignment.peers))),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": assignment.job_id,
        "TORCHELASTIC_RESTART_COUNT": "0",  # no agent restarts a worker: the job starts anew, on new ports
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "MASTER_ADDR": assignment.peers[0].host,
        "MASTER_PORT": str(assignment.peers[0].ports[1]),
    }


def _prepend(folder: str, search_path: str) -> str:
    return f"{folder}{os.pathsep}{search_path}" if search_path else folder
