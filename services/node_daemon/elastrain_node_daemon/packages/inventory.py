"""Which libraries a job finds, and in which versions."""

import contextlib
import functools
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from elastrain.v1.node_service_pb2 import Libraries

_MAX_LIBRARIES = 5000
_INSTALLED = re.compile(r"([\w.]{1,100})-([\w.!+]{1,60})(?:\.dist-info|(?:-py[\d.]+)?\.egg-info)", re.ASCII)
_VECTOR_FLAGS = ("avx", "avx2", "avx512f", "avx512_bf16", "amx_tile", "asimd", "sve")


def libraries(environment: Path | None = None) -> Libraries:
    """`environment` holds the packages that were installed for the job."""
    of_node = _versions_in(map(Path, sys.path)) | {"python": platform.python_version()} | _instruction_set()
    return Libraries(
        of_node=of_node,
        of_job=_versions_in(environment.glob("lib/python*/site-packages") if environment else []),
    )


def libraries_of(python: str) -> Libraries:
    """Of a user's own Python. Root does not list it for them unless everyone could."""
    environment = Path(python).parent.parent
    folders = [each.resolve() for each in environment.glob("lib/python*/site-packages")]
    if os.geteuid() == 0:
        folders = [each for each in folders if all(p.stat().st_mode & 0o001 for p in (each, *each.parents))]
    return Libraries(of_node=_instruction_set(), of_job=_versions_in(folders))


def _versions_in(folders: Iterable[Path]) -> dict[str, str]:
    """From names alone: that is quick, and opens no file that a user's package has written."""
    versions: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_INSTALLED.fullmatch, os.listdir(folder))):
                if len(versions) < _MAX_LIBRARIES:
                    versions.setdefault(re.sub(r"[._]+", "-", match[1]).lower(), match[2])
    return versions


@functools.cache
def _instruction_set() -> dict[str, str]:
    """Libraries choose their kernels by it, so bits change with it."""
    flags: list[str] = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        flags = next((line.split() for line in file if line.startswith(("flags", "Features"))), [])
    return {"cpu instructions": " ".join([platform.machine(), *(f for f in _VECTOR_FLAGS if f in flags)])}
