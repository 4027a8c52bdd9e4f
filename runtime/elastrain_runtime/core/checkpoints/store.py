"""A job's checkpoints at the job manager: choosing one to resume from, and writing new ones."""

import contextlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from elastrain_runtime.core.checkpoints import manifest
from elastrain_runtime.core.checkpoints.manifest import Entry
from elastrain_runtime.core.checkpoints.staging import Staging
from elastrain_runtime.core.errors import say
from elastrain_runtime.core.node import Node, Refused, patiently


@dataclass
class Snapshot:
    """An entry whose slow half, writing the variables, is left for another thread."""

    entry: Entry
    variables: Iterable[memoryview]


class CheckpointStore:
    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        self._node, self._on_change = node, on_change
        self._writer = ThreadPoolExecutor(1, "checkpoint")  # the process waits for it as it exits
        self._writing: Future[None] | None = None
        self.staging = Staging(node)
        self.earlier: list[Entry] = []
        """The calls to `fit` that have ended."""
        self.last_saved = time.monotonic()
        self.error, self.failures = "", 0

    def choose(self, checkpoints: list[Any]) -> tuple[list[Entry], str]:
        """The newest that is whole. Failing that, as much of one as is left, and a clause that says so."""
        remains: list[Entry] | None = None
        damage = ""
        for saved in checkpoints:
            if self.staging.lost([saved["manifest_digest"]]):
                entries, lost, what = [], set(), "its list of contents"
            else:
                entries = manifest.decoded(self.staging.read(saved["manifest_digest"]))
                lost = set(self.staging.lost({each for entry in entries for each in entry.digests()}))
                if not lost:
                    return entries, ""
                paths = (file["path"] for entry in entries for file in entry.files if file["digest"] in lost)
                what = next(paths, "the state of training")
            say(f"passing over the checkpoint of step {saved['step']}, in which {what} is damaged.")
            damage = damage or f"no checkpoint is whole: in that of step {saved['step']}, {what} is damaged"
            if remains is None and entries and entries[-1].variables not in lost:
                remains = [_without(entry, lost) for entry in entries]
        return remains or [], damage

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def save(self, capture: Callable[[], Snapshot], step: int, *, verify: bool = False) -> Entry | None:
        """With `verify`, blobs that were stored before are read back, since the job is about to need them."""
        self.wait()  # one at a time, so that there is at most one copy of the variables
        self.last_saved = time.monotonic()
        try:
            snapshot = capture()
        except OSError as error:
            self._fail(step, f"{error.strerror or error}.")
            return None
        self._writing = self._writer.submit(self._write, snapshot, list(self.earlier), step, verify)
        return snapshot.entry

    def wait(self, seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            if self._writing:
                self._writing.result(seconds)

    def _write(self, snapshot: Snapshot, earlier: list[Entry], step: int, verify: bool) -> None:
        try:
            snapshot.entry.variables = self.staging.add(snapshot.variables)
            entries = [
                each if each.variables else Entry("repeated", each.has_raised)
                for each in [*earlier, snapshot.entry]
            ]
            saved = {
                "step": step,
                "finished_fits": sum(each.outcome != "unfinished" for each in entries),
                "manifest_digest": self.staging.add([manifest.encoded(entries)]),
            }
            digests = {digest for entry in entries for digest in entry.digests()}
            self.staging.send({*digests, str(saved["manifest_digest"])}, verify)
            patiently(lambda: self._node.call("CreateCheckpoint", checkpoint=saved, digests=[*digests]))
            self.error = ""
        except (OSError, Refused) as error:
            self._fail(step, f"{error.strerror}." if isinstance(error, OSError) else str(error))
        finally:
            snapshot.variables = ()
        self.staging.keep_only({digest for entry in [*earlier, snapshot.entry] for digest in entry.digests()})

    def _fail(self, step: int, sentence: str) -> None:
        say(f"no checkpoint at step {step}. {sentence}")
        self.error, self.failures = sentence, self.failures + 1
        self._on_change()


def _without(entry: Entry, lost: set[str]) -> Entry:
    if entry.variables in lost:
        return Entry("repeated")
    if lost & {entry.python_state, *entry.blobs}:
        entry = replace(entry, python_state="", traces=[], blobs=[], old={})
    return replace(entry, files=[file for file in entry.files if file["digest"] not in lost])
