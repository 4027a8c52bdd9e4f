"""What a resume compares of the data: its arrays, lists and tables, and the files that it names."""

import contextlib
import hashlib
import itertools
import os
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from elastrain_runtime.core.checkpoints import holders
from elastrain_runtime.data.data_files import MAX_FOLDERS, READ_BYTES, DataFiles
from elastrain_runtime.data.opened_files import MAX_FILES
from elastrain_runtime.frameworks.torch import tensors

_ROWS_AT_A_TIME = 1000


class DataMarks:
    def __init__(self, things: Iterable[Any], texts: Iterable[str]) -> None:
        """`things` are all that the loaders lead to, and `texts` are those among their attributes."""
        hasher, self._files = hashlib.sha256(), DataFiles()
        self._names = dict.fromkeys(texts)
        for thing in things:
            hasher.update(repr(self._mark_of(thing)).encode())
        self._content = hasher.hexdigest()[:16]
        self._files.add([*self._names, *_files_of_rows(self._names)], unless_new=True)

    def saved(self) -> dict[str, str]:
        return {"content": self._content, "files": self._files.encoded()}

    def difference_from(self, saved: Mapping[str, str]) -> str:
        """As a clause."""
        if changed := self._files.difference_from(saved["files"], is_whole=False):
            return f"its data has changed: {changed}"
        return "its dataset holds other values than it did" * (saved["content"] != self._content)

    def _mark_of(self, thing: Any) -> object:
        if isinstance(thing, torch.Tensor):
            return tensors.is_plain(thing) and thing.device.type == "cpu" and _checksum_of(thing)
        if isinstance(thing, np.memmap) and thing.filename:
            return list(self._values_among([os.fspath(thing.filename)]))
        if isinstance(thing, np.ndarray):
            return list(self._values_among(thing.flat)) if thing.dtype.hasobject else holders.checksum(thing)
        if isinstance(thing, list | dict):
            return list(self._values_among(thing.items() if isinstance(thing, dict) else thing))
        if _is_a(thing, "datasets", "Dataset"):
            return len(thing), _checksum_of_rows(thing)
        if _is_a(thing, "pandas", "DataFrame"):
            return list(self._values_among(thing.itertuples()))
        if _is_a(thing, "h5py", "HLObject") and thing:
            self._note(thing.file.filename)
        return None

    def _values_among(self, items: Iterable[Any]) -> Iterator[object]:
        """Less the paths, which are others in each worker. It notes each text as the name of a file."""
        for item in items:
            if isinstance(item, tuple):
                yield from self._values_among(item)
            elif isinstance(item, str | PurePath):
                self._note(text := str(item))
                yield "/" if text.startswith("/") else text
            elif isinstance(item, int | float | np.generic):
                yield item

    def _note(self, name: str) -> None:
        if len(self._names) < MAX_FILES:
            self._names[name] = None


def _files_of_rows(texts: Collection[str]) -> list[str]:
    """In the folders among the texts, those that a number or a text names but for its suffix.

    OpenCV and the like open them past Python.
    """
    found: list[str] = []
    for folder in itertools.islice(filter(os.path.isdir, texts), MAX_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MAX_FILES - len(found)):
                if (stem := os.path.splitext(entry.name)[0]).isdigit() or stem in texts:
                    found.append(entry.path)
    return sorted(found)


def _is_a(thing: Any, library: str, kind: str) -> bool:
    """Without importing the library."""
    return isinstance(thing, getattr(sys.modules.get(library), kind, ()))


def _checksum_of(tensor: Any) -> object:
    return tuple(tensor.shape), zlib.crc32(tensors.array_of(tensor).data)


def _checksum_of_rows(dataset: Any) -> int:
    """Not its fingerprint, which is random after a `map` that cannot be pickled."""
    checksum, budget = 0, READ_BYTES
    for table in dataset.with_format("arrow").iter(_ROWS_AT_A_TIME):
        for batch in table.combine_chunks().to_batches():
            checksum, budget = zlib.crc32(batch.serialize(), checksum), budget - batch.nbytes
        if budget < 0:
            break
    return checksum
