"""Calls to the cluster, which the node daemon passes on. The calls are those of worker_service.proto."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

SOCKET, KEY_FILE = "node.sock", "node.key"


class Unreachable(Exception):
    """The daemon or the job manager is away, and may come back."""


class Refused(Exception):
    """The message is a sentence."""


class Replaced(Refused):
    """This worker no longer belongs to its job."""


@dataclass(frozen=True)
class Settings:
    release: str
    """The version of Elastrain."""
    worker_id: int
    is_data_worker: bool
    host: str
    secret: str
    authority: str
    certificate_and_key: str
    logical_workers: int
    logical_workers_defaulted: bool
    exact: bool
    checkpoint_seconds: float
    max_data_workers: int
    secret_names: list[str]
    """Of the variables that hold the job's own secrets."""
    nccl: dict[str, Any]
    """The fields of an NcclOffer."""
    device_type: str = ""


class Node:
    """Any thread may use it. Every call is safe to repeat."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def settings(self) -> Settings:
        given = patiently(lambda: self.call("GetSettings"))
        return Settings(**{name: given[name] for name in Settings.__dataclass_fields__ if name in given})

    def call(self, name: str, /, **fields: Any) -> Any:
        with self._calling(name, fields) as stream:
            return _next_line(stream)["result"]

    def record_span(self, name: str, began_ns: int) -> None:
        """In the job's trace, if it has one."""
        with contextlib.suppress(Unreachable, Refused):
            self.call("RecordSpan", name=name, began_ns=began_ns)

    def write_blobs(self, folder: Path, digests: Collection[str]) -> None:
        """From files that are named by their digests."""
        sizes = [(digest, (folder / digest).stat().st_size) for digest in digests]
        with self._calling("WriteBlobs", {"blobs": sizes}) as stream:
            with contextlib.suppress(ConnectionError):  # the answer says why
                for digest in digests:
                    with (folder / digest).open("rb") as file:
                        shutil.copyfileobj(file, stream)
                stream.flush()
            _next_line(stream)

    def read_blobs(self, folder: Path, digests: Collection[str]) -> None:
        with self._calling("ReadBlobs", {"digests": list(digests)}) as stream:
            for digest in digests:
                hasher, chunk = hashlib.sha256(), {"last": False}
                with (folder / "arriving").open("wb") as file:
                    while not chunk["last"]:
                        chunk = _next_line(stream)
                        if len(data := stream.read(chunk["bytes"])) < chunk["bytes"]:
                            raise Unreachable
                        hasher.update(data)
                        file.write(data)
                if hasher.hexdigest() != digest:
                    raise Refused(f"The stored file {digest[:12]} is damaged.")
                (folder / "arriving").replace(folder / digest)

    @contextlib.contextmanager
    def _calling(self, name: str, fields: dict[str, Any]) -> Iterator[io.BufferedRWPair]:
        with socket.socket(socket.AF_UNIX) as daemon:
            folder = os.open(self.root, os.O_PATH)
            try:
                daemon.connect(f"/proc/self/fd/{folder}/{SOCKET}")  # the real path may be too long for one
                request = json.dumps({"call": name, "fields": fields})
                daemon.sendall(f"{(self.root / KEY_FILE).read_text()}\n{request}\n".encode())
            except OSError:
                raise Unreachable from None
            finally:
                os.close(folder)
            stream = daemon.makefile("rwb")
            try:
                yield stream
            except ConnectionError:
                raise Unreachable from None
            finally:
                with contextlib.suppress(ConnectionError):
                    stream.close()


def patiently(call: Callable[[], T]) -> T:
    delay = 0.02
    while True:
        try:
            return call()
        except Unreachable:
            time.sleep(delay)
            delay = min(2 * delay, 1.0)


def _next_line(stream: io.BufferedRWPair) -> Any:
    if not (line := stream.readline()).endswith(b"\n"):
        raise Unreachable
    answer = json.loads(line)
    match answer.get("error"):
        case None:
            return answer
        case "UnavailableError":
            raise Unreachable
        case "AuthenticationError" | "PermissionDeniedError":
            raise Replaced(answer["message"])
    raise Refused(answer["message"])
