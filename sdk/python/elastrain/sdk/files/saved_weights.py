"""The weights that a job's newest whole checkpoint holds, in a file that its framework loads.

It reads the manifest that docs/reference/formats.md describes, and copies bytes, so it needs no NumPy.
"""

import itertools
import json
import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from elastrain.base.blobs.listing import digest_of
from elastrain.base.blobs.transfer import CHUNK_BYTES, Blobs, CorruptBlobError
from elastrain.base.errors import ElastrainError, NotFoundError
from elastrain.v1.folder_pb2 import FolderEntry

NEWEST_FORMAT = 3
_NPY_KINDS = {"bool": "b", "uint": "u", "int": "i", "float": "f", "bfloat": "f", "complex": "c"}

_SAFETENSORS_KINDS = {"float": "f", "uint": "u", "int": "i", "complex": "c", "e4m3fn": "e4m3"}


class _Array(NamedTuple):
    dtype: str
    shape: Sequence[int]
    offset: int


def fetch_weights(blobs: Blobs, manifest_digests: Sequence[str], folder: Path) -> FolderEntry:
    """Of the last model that was trained. The entry's path is the file's name in `folder`."""
    for digest in manifest_digests:
        try:
            manifest = json.loads(blobs.read(digest))
            if manifest["format"] > NEWEST_FORMAT:
                raise ElastrainError(
                    f"The checkpoint has format {manifest['format']}, and this Elastrain reads up to "
                    f"{NEWEST_FORMAT}. Upgrade it."
                )
            fit = [each for each in manifest["fits"] if each["variables"]][-1]
            blobs.unpack([FolderEntry(path="variables", digest=fit["variables"])], folder)
        except (CorruptBlobError, NotFoundError):
            continue
        file = write_weights(fit, folder / "variables")
        return FolderEntry(path=file.name, digest=digest_of(file), size_bytes=file.stat().st_size)
    raise CorruptBlobError("The weights are damaged in each of the job's checkpoints.")


def write_weights(fit: dict[str, Any], variables: Path) -> Path:
    """Beside `variables`. Formats 1 and 2 do not tell weights from other variables, so all are written."""
    kinds = [(dtype, shape) for *_, dtype, shape in fit["layout"]]
    offsets = itertools.accumulate((_size(*kind) for kind in kinds), initial=0)
    arrays = [_Array(*kind, offset) for kind, offset in zip(kinds, offsets, strict=False)]
    if fit.get("old") or "weights" not in fit:
        return _write_npz(arrays, variables, variables.with_name("variables.npz"))
    if fit.get("weight_names"):
        named = {name: arrays[place] for name, place in zip(fit["weight_names"], fit["weights"], strict=True)}
        return _write_safetensors(named, variables, variables.with_name("weights.safetensors"))
    return _write_npz(
        [arrays[place] for place in fit["weights"]], variables, variables.with_name("weights.npz")
    )


def _write_npz(arrays: Sequence[_Array], variables: Path, target: Path) -> Path:
    with zipfile.ZipFile(target, "w") as archive:
        for number, array in enumerate(arrays):
            is_widened = array.dtype == "bfloat16"  # NumPy has no such type
            descr = (
                f"<{_NPY_KINDS[array.dtype.rstrip('0123456789')]}{_size(array.dtype, ()) * (1 + is_widened)}"
            )
            header = repr({"descr": descr, "fortran_order": False, "shape": tuple(array.shape)})
            header += " " * (-(len(header) + 11) % 64) + "\n"
            with archive.open(zipfile.ZipInfo(f"arr_{number}.npy"), "w", force_zip64=True) as file:
                file.write(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode())
                for chunk in _chunks(array, variables):
                    file.write(_as_float32(chunk) if is_widened else chunk)
    return target


def _write_safetensors(arrays: dict[str, _Array], variables: Path, target: Path) -> Path:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, array in arrays.items():
        stop, kind = start + _size(array.dtype, array.shape), array.dtype
        for word, letters in _SAFETENSORS_KINDS.items():
            kind = kind.replace(word, letters)
        header[name], start = (
            {"dtype": kind.upper(), "shape": array.shape, "data_offsets": [start, stop]},
            stop,
        )
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with target.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for array in arrays.values():
            file.writelines(_chunks(array, variables))
    return target


def _size(dtype: str, shape: Sequence[int]) -> int:
    bits = int(dtype.partition("_")[0].lstrip("abcdefghijklmnopqrstuvwxyz") or 8)
    return math.prod(shape) * bits // 8


def _chunks(array: _Array, variables: Path) -> Iterator[bytes]:
    size = _size(array.dtype, array.shape)
    with variables.open("rb") as file:
        file.seek(array.offset)
        for start in range(0, size, CHUNK_BYTES):
            yield file.read(min(CHUNK_BYTES, size - start))


def _as_float32(bfloat16: bytes) -> bytearray:
    """A bfloat16 is the upper half of a float32."""
    wide = bytearray(2 * len(bfloat16))
    wide[2::4], wide[3::4] = bfloat16[0::2], bfloat16[1::2]
    return wide
