"""Finds NCCL, and lets jobs use it only once it has passed a self-test on this machine."""

import ctypes.util
import logging
import subprocess
import sys
from pathlib import Path

from elastrain_runtime.core.collectives.choice import NcclOffer

log = logging.getLogger(__name__)

_SELF_TEST_SECONDS = 90


def nccl_offer(host: str, has_cards: bool, trusts_network: bool) -> NcclOffer:
    if not has_cards:
        return NcclOffer(why_not=f"the node at {host} has no GPU", host=host)
    library = find_nccl()
    why_not = failure_of(library) if library else "NCCL is not installed"
    if why_not:
        log.warning("Workers here exchange their sums over sockets, because %s.", why_not)
        return NcclOffer(why_not=f"at {host}, {why_not}", host=host)
    return NcclOffer(library, "", host, trusts_network)


def find_nccl() -> str:
    """The one that pip installs with a framework, or else the system's."""
    installed = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    return next((str(each) for each in installed if each.exists()), ctypes.util.find_library("nccl") or "")


def failure_of(*libraries: str) -> str:
    """As a clause."""
    command = [sys.executable, "-m", "elastrain_runtime.core.collectives.self_test", *libraries]
    try:
        ended = subprocess.run(
            command, capture_output=True, text=True, timeout=_SELF_TEST_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"NCCL's self-test did not end within {_SELF_TEST_SECONDS} s"
    cause = ended.stderr.strip().rpartition("\n")[2] or f"exit code {ended.returncode}"
    return f"NCCL's self-test failed ({cause})" if ended.returncode else ""
