"""The chief's own copy of each blob in its checkpoint. One that the job manager loses can be sent again."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from elastrain_runtime.core.node import Node, patiently

_CHUNK_BYTES = 2**20


class Staging:
    def __init__(self, node: Node) -> None:
        self._node, self._folder = node, node.root / "staging"
        self._folder.mkdir(exist_ok=True)

    def add(self, pieces: Iterable[bytes | memoryview]) -> str:
        """Returns the digest. Only one piece at a time is in memory."""
        hasher = hashlib.sha256()
        descriptor, name = tempfile.mkstemp(dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                for piece in pieces:
                    hasher.update(piece)
                    file.write(piece)
        except BaseException:
            os.unlink(name)
            raise
        os.replace(name, self._folder / hasher.hexdigest())
        return hasher.hexdigest()

    def add_file(self, path: str) -> str:
        with open(path, "rb") as file:
            return self.add(iter(lambda: file.read(_CHUNK_BYTES), b""))

    def path_of(self, digest: str) -> Path:
        self.fetch([digest])
        return self._folder / digest

    def read(self, digest: str) -> bytes:
        return self.path_of(digest).read_bytes()

    def has(self, digest: str) -> bool:
        return (self._folder / digest).exists()

    def fetch(self, digests: Collection[str]) -> None:
        def attempt() -> None:
            if absent := {each for each in digests if not self.has(each)}:
                self._node.read_blobs(self._folder, absent)

        patiently(attempt)

    def lost(self, digests: Collection[str], verify: bool = True) -> list[str]:
        """Those that the job manager lacks. With `verify` it reads the others, to see that they are whole."""
        return list(patiently(lambda: self._node.call("FindMissingBlobs", digests=[*digests], verify=verify)))

    def send(self, digests: Collection[str], verify: bool) -> None:
        def attempt() -> None:
            if missing := self.lost(digests, verify):
                self._node.write_blobs(self._folder, missing)

        patiently(attempt)

    def keep_only(self, digests: Collection[str]) -> None:
        for path in self._folder.iterdir():
            if path.name not in digests:
                path.unlink()
