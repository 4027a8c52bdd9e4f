"""Each worker's output, as bytes in a file."""

import threading
from collections.abc import Iterable
from pathlib import Path

CHUNK_BYTES = 256 * 1024

_TAIL_BYTES = 16 * 1024
_TAIL_LINES = 20
_TRACEBACK = "Traceback (most recent call last):"


class LogStore:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._appending = threading.Lock()

    def append(self, job_id: int, worker_id: int, offset: int, data: bytes) -> int:
        """Returns the log's size. Bytes that it has already, or that would leave a gap, are not written."""
        path = self._path(job_id, worker_id)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._appending, path.open("ab") as file:
            if 0 <= offset <= file.tell():
                file.write(data[file.tell() - offset :])
            return file.tell()

    def read(self, job_id: int, worker_ids: Iterable[int], offset: int) -> bytes:
        """A chunk of these workers' logs, laid end to end. Only the last of them can still grow."""
        for worker_id in worker_ids:
            size = self._size(job_id, worker_id)
            if offset < size:
                return self._read(job_id, worker_id, offset, CHUNK_BYTES)
            offset -= size
        return b""

    def size(self, job_id: int, worker_ids: Iterable[int]) -> int:
        return sum(self._size(job_id, worker_id) for worker_id in worker_ids)

    def last_words(self, job_id: int, worker_id: int) -> str:
        """The last traceback if there is one near the end, or else the last lines."""
        size = self._size(job_id, worker_id)
        tail = self._read(job_id, worker_id, max(size - _TAIL_BYTES, 0), _TAIL_BYTES) if size else b""
        text = tail.decode(errors="replace").replace("\0", "")
        if _TRACEBACK in text:
            return text[text.rindex(_TRACEBACK) :]
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
        return "\n".join(lines[-_TAIL_LINES:])

    def _read(self, job_id: int, worker_id: int, offset: int, size: int) -> bytes:
        with self._path(job_id, worker_id).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def _size(self, job_id: int, worker_id: int) -> int:
        try:
            return self._path(job_id, worker_id).stat().st_size
        except FileNotFoundError:
            return 0

    def _path(self, job_id: int, worker_id: int) -> Path:
        return self._root / str(job_id) / f"{worker_id}.log"
