"""A worker's environment."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from elastrain import hook, job_spec
from elastrain.files.job_folders import JobFolders
from elastrain.rpc.wire import join_address
from elastrain.v1.node_service_pb2 import Assignment

_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_NOT_INHERITED = ("TF_CONFIG", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OLDPWD")


def environment_of(
    assignment: Assignment,
    inherited: Mapping[str, str],
    folders: JobFolders,
    traceparent: str,
    packages: Path | None = None,
) -> dict[str, str]:
    """The daemon's variables less its tokens, then defaults, then the job's own, then the fixed ones."""
    spec = assignment.spec
    env = {k: v for k, v in inherited.items() if not k.startswith("ELASTRAIN_") and k not in _NOT_INHERITED}
    env["PATH"] = _prepend(str(Path(sys.executable).parent), env.get("PATH", os.defpath))
    if packages:
        env |= {"PATH": _prepend(str(packages / "bin"), env["PATH"]), "VIRTUAL_ENV": str(packages)}
    env["PYTHONUNBUFFERED"] = "1"
    env |= dict.fromkeys(_THREAD_VARIABLES, str(spec.threads))
    if job_spec.is_live(spec):
        env["PYTHONHASHSEED"] = str(spec.seed)
        if assignment.devices and not any(device.uuid for device in assignment.devices):
            # It keeps what is freed. malloc hands each large gradient back, and faults it in again.
            env |= _pooled_host_memory(psutil.virtual_memory().total)
    env |= {**spec.env, **spec.secrets}
    env |= {
        "PWD": str(folders.work),
        "CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in assignment.devices if device.uuid),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "ELASTRAIN_JOB_ID": assignment.job_id,
        "ELASTRAIN_OUTPUT_DIR": str(folders.output),
        "ELASTRAIN_CHECKPOINT_DIR": str(folders.checkpoint),
        "ELASTRAIN_CHIEF": "1" if assignment.rank == 0 else "0",
        "ELASTRAIN_SEED": str(spec.seed),
    }
    if traceparent:
        env["TRACEPARENT"] = traceparent
    env["PYTHONPATH"] = _prepend(str(Path(hook.__file__).parent), env.get("PYTHONPATH", ""))
    env["ELASTRAIN_RESIZE"] = "live" if job_spec.is_live(spec) else "restart"
    if assignment.cap_bytes:
        env.pop("TF_GPU_ALLOCATOR", None)  # cuda_malloc_async would turn the cap into a hint
        env |= cap_variables(assignment.cap_bytes, on_gpus=any(device.uuid for device in assignment.devices))
    return env if job_spec.is_live(spec) else env | _distributed_variables(assignment)


def cap_variables(cap_bytes: int, *, on_gpus: bool) -> dict[str, str]:
    """The hook caps a GPU's allocator. On a slot, TensorFlow is told to use the same kind for host memory."""
    return {"ELASTRAIN_MEMORY_CAP_BYTES": str(cap_bytes)} | (
        {} if on_gpus else _pooled_host_memory(cap_bytes)
    )


def _pooled_host_memory(limit_bytes: int) -> dict[str, str]:
    return {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(max(limit_bytes >> 20, 1))}


def _distributed_variables(assignment: Assignment) -> dict[str, str]:
    addresses = [join_address(peer.host, peer.ports[0]) for peer in assignment.peers]
    return {
        "TF_CONFIG": json.dumps(
            {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": assignment.rank}}
        ),
        "RANK": str(assignment.rank),
        "LOCAL_RANK": "0",  # each worker sees only its own devices
        "WORLD_SIZE": str(len(assignment.peers)),
        "MASTER_ADDR": assignment.peers[0].host,
        "MASTER_PORT": str(assignment.peers[0].ports[1]),
    }


def _prepend(folder: str, search_path: str) -> str:
    return f"{folder}{os.pathsep}{search_path}" if search_path else folder
