"""Each worker's output, as bytes in files. A log that has to be cut keeps its beginning and its end."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from elastrain.base.units import format_size
from elastrain_job_manager.store.files.disk_space import require_room

CHUNK_BYTES = 256 * 1024
MAX_TAIL_BYTES = 8 * 1024**2

_SEGMENTS = 8
_SEGMENT_BYTES = 8 * 1024**2
_LAST_WORDS_BYTES = 16 * 1024
_LAST_WORDS_LINES = 20
_TRACEBACK = "Traceback (most recent call last):"


class Chunk(NamedTuple):
    data: bytes
    next_offset: int


class _Segment(NamedTuple):
    start: int
    end: int
    path: Path


class LogStore:
    """A log is WORKER.log, then WORKER.log.OFFSET for each later segment. Offsets count dropped bytes."""

    def __init__(self, root: Path, limit_bytes: int = 0) -> None:
        """A limit of 0 keeps all."""
        self._root = root
        self._has_limit = bool(limit_bytes)
        self._segment_bytes = max(limit_bytes // _SEGMENTS, 1) if limit_bytes else _SEGMENT_BYTES
        self._lock = threading.RLock()

    def append(
        self,
        job_id: int,
        worker_id: int,
        offset: int,
        data: bytes,
        after_gap: bool = False,
        may_grow: bool = True,
    ) -> int:
        """Returns the log's size. Bytes that it has already, or that would leave a gap, are not written.

        A long log that may not grow makes room for each new segment by dropping one from its middle.
        """
        first = self.folder(job_id) / f"{worker_id}.log"
        first.parent.mkdir(parents=True, exist_ok=True)
        require_room(first.parent, len(data))
        with self._lock:
            segments = self._segments(job_id, [worker_id])
            last = segments[-1] if segments else _Segment(0, 0, first)
            if offset < 0 or (offset > last.end and not after_gap):
                return last.end
            position, data = max(offset, last.end), data[max(last.end - offset, 0) :]
            while data:
                if position > last.end or last.end - last.start >= self._segment_bytes:
                    last = _Segment(position, position, first.with_name(f"{first.name}.{position}"))
                room = self._segment_bytes - (last.end - last.start)
                with last.path.open("ab") as file:
                    position += file.write(data[:room])
                last, data = last._replace(end=position), data[room:]
            if self._has_limit or not may_grow:
                room = _SEGMENTS if self._has_limit else max(_SEGMENTS, len(segments))
                for dropped in self._segments(job_id, [worker_id])[room - _SEGMENTS + 1 : 1 - _SEGMENTS]:
                    dropped.path.unlink()
            return last.end

    def read(self, job_id: int, worker_ids: Sequence[int], offset: int) -> Chunk:
        """From these workers' logs, laid end to end. Only the last of them can still grow."""
        with self._lock:
            for segment in self._segments(job_id, worker_ids):
                if offset < segment.start:
                    dropped = format_size(segment.start - offset)
                    mark = f"\nelastrain: {dropped} of this log were dropped here, for want of room.\n"
                    return Chunk(mark.encode(), segment.start)
                if offset < segment.end:
                    data = _read(segment, offset, CHUNK_BYTES)
                    return Chunk(data, offset + len(data))
        return Chunk(b"", offset)

    def size(self, job_id: int, worker_ids: Sequence[int]) -> int:
        with self._lock:
            return max((segment.end for segment in self._segments(job_id, worker_ids)), default=0)

    def start_of_last_lines(self, job_id: int, worker_ids: Sequence[int], lines: int) -> int:
        with self._lock:
            size = start = self.size(job_id, worker_ids)
            for start, data in self._backwards(job_id, worker_ids, MAX_TAIL_BYTES) if lines else []:
                cut = min(len(data), size - 1 - start)  # a newline at the very end begins no line
                while (cut := data.rfind(b"\n", 0, cut)) >= 0:
                    if (lines := lines - 1) == 0:
                        return start + cut + 1
        return start

    def last_words(self, job_id: int, worker_id: int) -> str:
        """The last traceback if there is one near the end, or else the last lines."""
        with self._lock:
            pieces = [data for _, data in self._backwards(job_id, [worker_id], _LAST_WORDS_BYTES)]
        text = b"".join(reversed(pieces)).decode(errors="replace").replace("\0", "")
        if _TRACEBACK in text:
            return text[text.rindex(_TRACEBACK) :]
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
        return "\n".join(lines[-_LAST_WORDS_LINES:])

    def folder(self, job_id: int) -> Path:
        return self._root / str(job_id)

    def delete(self, job_id: int) -> None:
        with self._lock:
            shutil.rmtree(self.folder(job_id), ignore_errors=True)

    def _backwards(self, job_id: int, worker_ids: Sequence[int], limit: int) -> Iterator[tuple[int, bytes]]:
        """Chunks and their offsets, from the end back to a gap or to `limit` bytes."""
        segments = self._segments(job_id, worker_ids)
        position = segments[-1].end if segments else 0
        floor = position - limit
        for segment in reversed(segments):
            while position <= segment.end and position > max(segment.start, floor):
                start = max(position - CHUNK_BYTES, segment.start, floor)
                yield start, _read(segment, start, position - start)
                position = start

    def _segments(self, job_id: int, worker_ids: Sequence[int]) -> list[_Segment]:
        segments: list[_Segment] = []
        for worker_id in worker_ids:
            base = segments[-1].end if segments else 0
            paths = self.folder(job_id).glob(f"{worker_id}.log*")
            starts = {path: base + int(path.suffix.removeprefix(".log").lstrip(".") or 0) for path in paths}
            segments += sorted(
                _Segment(start, start + path.stat().st_size, path) for path, start in starts.items()
            )
        return segments


def _read(segment: _Segment, offset: int, size: int) -> bytes:
    with segment.path.open("rb") as file:
        file.seek(offset - segment.start)
        return file.read(size)
