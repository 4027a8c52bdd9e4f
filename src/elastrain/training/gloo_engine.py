"""Moves bytes between workers with Gloo, through host memory."""

import functools
import importlib.machinery
import importlib.util
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from elastrain.training.engine import LinkError, Vector, aligned_empty

_CONNECT_SECONDS = 3.0  # Gloo waits five times this for a peer that died while connecting


class GlooEngine:
    """Gloo holds the GIL while it waits, so call it only when all members are known to be about to."""

    def __init__(
        self,
        rank: int,
        size: int,
        host: str,
        swap_addresses: Callable[[bytes], Sequence[bytes]],
        timeout_seconds: float,
    ) -> None:
        """`swap_addresses` takes this member's address and returns everyone's, by rank."""
        self.rank, self.size = rank, size
        gloo = _bindings()
        self._context = gloo.rendezvous.Context(rank, size)
        self._context.setTimeout(timedelta(seconds=_CONNECT_SECONDS))
        store = _Store(swap_addresses)
        try:
            self._context.connectFullMesh(gloo.rendezvous.CustomStore(store), _device(host))
        except RuntimeError as error:
            self.close()
            raise LinkError(str(error)) from None
        self._context.setTimeout(timedelta(seconds=timeout_seconds))

    def all_to_all(self, rows: Vector) -> Vector:
        received = aligned_empty(rows.shape, rows.dtype)
        self._run("all_to_all", rows, received)
        return received

    def all_gather(self, row: Vector) -> Vector:
        received = aligned_empty((self.size, *row.shape), row.dtype)
        self._run("allgather", row, received)
        return received

    def broadcast(self, data: Vector) -> None:
        self._run("broadcast", data, data)

    def close(self) -> None:
        """Also wakes every member that is waiting for this one."""
        self._context = None

    def _run(self, operation: str, sent: Vector, received: Vector) -> None:
        assert sent.flags.c_contiguous
        if self._context is None:
            raise LinkError("the engine is closed")
        if not sent.nbytes:
            return
        gloo = _bindings()
        try:
            getattr(gloo, operation)(
                self._context,
                sent.ctypes.data,
                received.ctypes.data,
                sent.nbytes,
                gloo.GlooDataType_t.glooUint8,
            )
        except RuntimeError as error:
            self.close()
            raise LinkError(str(error)) from None


class _Store:
    """The methods that Gloo calls. Each member sets one key, its rank, and then reads the others."""

    def __init__(self, swap_addresses: Callable[[bytes], Sequence[bytes]]) -> None:
        self._swap = swap_addresses
        self._addresses: Sequence[bytes] = ()

    def set_tcp(self, key: str, address: bytes) -> None:
        self._addresses = self._swap(address)

    def get_tcp(self, key: str) -> bytes:
        return self._addresses[int(key)]

    def wait(self, keys: list[str]) -> None:
        pass


@functools.cache
def _device(host: str) -> Any:
    tcp = _bindings().transport.tcp
    return tcp.CreateDevice(tcp.attr(host))


@functools.cache
def _bindings() -> Any:
    # Loaded by path: importing the xoscar package takes over a second, and installs its own event loop.
    package = importlib.util.find_spec("xoscar")
    folders = (
        [f"{folder}/collective" for folder in package.submodule_search_locations or []] if package else []
    )
    spec = importlib.machinery.PathFinder.find_spec("xoscar_pygloo", folders)
    if spec is None or spec.loader is None:
        raise ImportError("xoscar, which brings Gloo, is not installed")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
