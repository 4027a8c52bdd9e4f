"""A backup's file: a tar archive with a header first and the SHA-256 of every member last."""

import hashlib
import io
import json
import os
import re
import shutil
import tarfile
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain.base.version import __version__

FORMAT = 2
DATABASE = "elastrain.db"
FOLDERS = ("blobs", "logs", "tls")
SIGNING_KEY = "signing-key"
TOKENS = ("admin-token", "join-token", "service-token")
FILES = (SIGNING_KEY, *TOKENS, "webhook-cursor")
SEALED = ".sealed"
"""Ends the name of each credential. Format 1 has them in the clear, under their own names."""

_HEADER, _SUMS = "backup.json", "SHA256SUMS"
_UNUSED_IN_FORMAT_1 = "plain-text"
_MAX_HEADER_BYTES = 64 * 1024
_BLOCK_BYTES = 1024**2
_WITHIN_A_FOLDER = re.compile(rf"({'|'.join(FOLDERS)})(/[\w-][\w.@-]{{0,127}}){{1,3}}", re.ASCII)


class Header(NamedTuple):
    made_at: float
    cluster: str
    """The fingerprint of its signing key. Format 1 has none."""


def fingerprint(signing_key: Path) -> str:
    """Tells clusters apart, and gives nothing away. Empty if there is no such file."""
    return hashlib.sha256(signing_key.read_bytes().strip()).hexdigest() if signing_key.is_file() else ""


def is_credential(name: str) -> bool:
    return name in (SIGNING_KEY, *TOKENS) or name.startswith("tls/")


def is_state(name: str) -> bool:
    """Whether a backup can hold a file of this name. No such name leads out of the folder."""
    return name == DATABASE or name.removesuffix(SEALED) in FILES or bool(_WITHIN_A_FOLDER.fullmatch(name))


class _Hashed:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.hasher = hashlib.sha256()

    def read(self, size: int = -1, /) -> bytes:
        self.hasher.update(data := self._file.read(size))
        return data


class _Appended:
    """Lets tarfile write to a pipe. Its own stream mode fails a second time as it is collected."""

    def __init__(self, file: IO[bytes]) -> None:
        self.write = file.write

    def tell(self) -> int:
        return 0


class ArchiveWriter:
    def __init__(self, output: IO[bytes], cluster: str = "") -> None:
        self._tar = tarfile.open(fileobj=_Appended(output), mode="w", copybufsize=_BLOCK_BYTES)  # type: ignore[call-overload]  # noqa: SIM115
        self._sums: dict[str, str] = {}
        header = {"format": FORMAT, "release": __version__, "time": time.time(), "cluster": cluster}
        self._add_bytes(_HEADER, json.dumps(header).encode())

    def __contains__(self, name: str) -> bool:
        return name in self._sums

    def add(self, name: str, file: IO[bytes]) -> None:
        """A file that grows meanwhile is taken as long as it is now."""
        self._add(name, file, os.fstat(file.fileno()).st_size)

    def add_sealed(self, name: str, sealed: bytes) -> None:
        self._add_bytes(name + SEALED, sealed)

    def finish(self) -> None:
        self._add_bytes(_SUMS, _listing(self._sums))
        self._tar.close()

    def _add_bytes(self, name: str, content: bytes) -> None:
        self._add(name, io.BytesIO(content), len(content))

    def _add(self, name: str, file: IO[bytes], size: int) -> None:
        member, source = tarfile.TarInfo(name), _Hashed(file)
        member.size, member.mode, member.mtime = size, 0o600, int(time.time())
        self._tar.addfile(member, source)
        self._sums[name] = source.hasher.hexdigest()


def unpack(source: IO[bytes], folder: Path) -> Header:
    """Raises unless the archive is whole."""
    try:
        with tarfile.open(fileobj=source, mode="r|*") as tar:
            return _unpack(tar, folder)
    except tarfile.TarError as error:
        raise _damaged(str(error)) from None
    except TypeError:  # tarfile's answer to a gzip header that is cut short
        raise _damaged("it ends too early") from None


def _unpack(tar: tarfile.TarFile, folder: Path) -> Header:
    sums: dict[str, str] = {}
    header = Header(0.0, "")
    for member in tar:
        if not member.isreg() or member.issparse() or member.name in sums:
            raise _damaged(f'"{member.name[:100]}" does not belong in one')
        content = _Hashed(tar.extractfile(member) or io.BytesIO())
        if not sums:
            header = _read_header(member.name, content.read(_MAX_HEADER_BYTES))
        elif member.name == _SUMS:
            expected = _listing(sums)
            names = {name.removesuffix(SEALED) for name in sums}
            if content.read(len(expected) + 1) != expected or not {DATABASE, SIGNING_KEY} <= names:
                raise _damaged("its files do not match their checksums")
            return header._replace(cluster=header.cluster or fingerprint(folder / SIGNING_KEY))
        elif is_state(member.name):
            _write(content, folder / member.name)
        elif member.name != _UNUSED_IN_FORMAT_1:
            raise _damaged(f'"{member.name[:100]}" does not belong in one')
        sums[member.name] = content.hasher.hexdigest()
    raise _damaged("it ends too early")


def _read_header(name: str, content: bytes) -> Header:
    try:
        header: dict[str, Any] = json.loads(content) if name == _HEADER else {}
        if header["format"] > FORMAT:
            raise ElastrainError(
                f"The backup has format {header['format']}, but this Elastrain reads up to {FORMAT}. "
                "Upgrade Elastrain."
            )
        return Header(float(header["time"]), str(header.get("cluster", "")))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _damaged(f"it does not begin with {_HEADER}") from None


def _write(content: _Hashed, path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except (FileExistsError, NotADirectoryError):
        raise _damaged("a name in it is both a file and a folder") from None
    with open(descriptor, "wb") as file:
        shutil.copyfileobj(content, file, _BLOCK_BYTES)
        file.flush()
        os.fsync(descriptor)


def _listing(sums: dict[str, str]) -> bytes:
    return "".join(f"{digest}  {name}\n" for name, digest in sums.items()).encode()


def _damaged(why: str) -> InvalidInputError:
    return InvalidInputError(f"This is not a whole backup of Elastrain: {why}. Nothing was changed.")
