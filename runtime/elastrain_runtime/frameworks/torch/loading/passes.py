"""One pass over a DataLoader, which can be replayed up to any of its batches."""

import copy
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

import torch
from torch.utils.data import IterableDataset

from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data.makers import Makers
from elastrain_runtime.data.scaling import Meter
from elastrain_runtime.frameworks.torch import internals, modes
from elastrain_runtime.frameworks.torch.loading.making import (
    CollateInAProcess,
    Keyed,
    Source,
    digest_of,
    received,
)
from elastrain_runtime.frameworks.torch.loading.sharing import Ordered, Sharing

_HELD_AHEAD = 2
"""So many of the last batches may still be with a trainer that fetches ahead."""
_MAX_LISTED_ROWS = 50_000_000
_PACKAGES_OF_PLAIN_SAMPLERS = {"torch", "accelerate", "transformers", "lightning", "pytorch_lightning"}


@dataclass
class Record:
    """What a checkpoint keeps of a pass."""

    key: int
    generators: list[Any] | None = None
    """As the sampler found them."""
    delivered: int = 0
    digests: deque[str] = field(default_factory=lambda: deque(maxlen=_HELD_AHEAD))


@dataclass
class _Failed:
    """In place of a batch. A script may catch the error and go on, which a generator could not."""

    error: Exception


def _or_failed(make: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return make(*arguments)
    except Exception as error:
        return _Failed(error)


class Host(Protocol):
    makers: Makers
    meter: Meter
    stock_iterator: Callable[[Any], Iterator[Any]]
    mismatch: str

    def before_a_first_batch(self, record: Record) -> None: ...

    def rewind_the_data(self) -> None: ...


class Lasting:
    """What stays from one pass over a loader to the next."""

    def __init__(self, name: str) -> None:
        self.sharing = Sharing(name)
        self.inner: Any = None
        """A copy of the loader, which has its processes."""
        self.jobs = _Jobs()


class _Jobs:
    """The inner loader's sampler."""

    of_this_pass: Iterator[Keyed] = iter(())

    def __iter__(self) -> Iterator[Keyed]:
        return self.of_this_pass


class Pass:
    """What `iter(loader)` returns. Dropping it ends the loader's processes at once, as in PyTorch."""

    def __init__(self, loader: Any, lasting: Lasting, record: Record, host: Host) -> None:
        self._loader, self._batches = loader, _Batches(loader, lasting, record, host).each()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if isinstance(batch := next(self._batches), _Failed):
            raise batch.error
        return batch

    def __len__(self) -> int:
        return len(self._loader)


class _Batches:
    def __init__(self, loader: Any, lasting: Lasting, record: Record, host: Host) -> None:
        self._loader, self._lasting, self._record, self._host = loader, lasting, record, host
        self._sharing = lasting.sharing
        self._is_a_stream = isinstance(loader.dataset, IterableDataset)

    def each(self) -> Iterator[Any]:
        record = self._record
        self._host.before_a_first_batch(record)
        order = iter(()) if self._is_a_stream else self._order()
        if record.delivered:
            held, batches = self._replayed(order)
            yield from itertools.repeat(None, record.delivered - len(held))
            yield from held
        else:
            batches = self._from(0, order)
        for batch in batches:
            record.delivered += 1
            record.digests.append(digest_of(batch, at_a_glance=True))
            yield batch

    def _replayed(self, order: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
        """The last batches that were delivered, and the rest. Skipping will do for data without state."""
        record = self._record
        orders = itertools.tee(order)
        for attempt, start in enumerate(
            [0] if self._is_a_stream else [record.delivered - len(record.digests), 0]
        ):
            if attempt:
                self._lasting.inner = None
                self._host.rewind_the_data()
            batches = self._from(start, itertools.islice(orders[attempt], start, None))
            held = list(deque(itertools.islice(batches, record.delivered - start), _HELD_AHEAD))
            if [digest_of(each, at_a_glance=True) for each in held] == list(record.digests):
                break
        else:
            self._host.mismatch = "its DataLoader gives other batches than it did"
        return held, batches

    def _order(self) -> Iterator[Any]:
        """The first draw is from the script's own generators, so the order is that of plain PyTorch."""
        sampler, record = internals.index_sampler_of(self._loader), self._record
        is_listed = (
            _is_plain(sampler) and len(self._loader) * (self._loader.batch_size or 1) < _MAX_LISTED_ROWS
        )
        if not is_listed:
            self._sharing.refusal = "its sampler is the script's own, or is very long, and is not read ahead"
        present = modes.generator_states()
        if record.generators:
            modes.set_generator_states(record.generators)
        rest = iter(sampler)
        first = list(itertools.islice(rest, None if is_listed else 1))
        if record.generators:
            modes.set_generator_states(present)
        record.generators = record.generators or present
        return itertools.chain(first, _with_keys(rest, derive(record.key, "sampler")))

    def _from(self, start: int, order: Iterator[Any]) -> Iterator[Any]:
        if self._is_a_stream:
            self._sharing.refusal = "it is an IterableDataset, which can only be read in order"
            with modes.keyed(self._record.key):
                batches = self._from_pytorch()
            return _with_keys(_surviving_errors(batches), self._record.key)
        keys = (derive(self._record.key, number) for number in itertools.count(start))
        return self._shared_out(map(Keyed, keys, order))

    def _shared_out(self, jobs: Iterator[Keyed]) -> Iterator[Any]:
        """The loader's processes and the data workers each take the next job when they have room."""
        loader, sharing, source = self._loader, self._sharing, Source.of(self._loader)
        taken: deque[tuple[Keyed, Ordered | Literal["the chief", "its processes"]]] = deque()

        def taken_by_its_processes() -> Iterator[Keyed]:
            for job in jobs:
                taken.append((job, "its processes"))
                yield job

        self._lasting.jobs.of_this_pass = taken_by_its_processes()
        from_its_processes = self._from_pytorch() if loader.num_workers else iter(())
        sharing.has_changed(is_between_passes=True)
        if loader.persistent_workers:
            sharing.refusal = (
                sharing.refusal or "it has persistent workers, whose copies of the dataset may differ"
            )
        while True:
            began, made = time.monotonic(), None
            if sharing.has_changed(is_between_passes=False):
                for number, (job, maker) in enumerate(list(taken)):
                    taken[number] = job, "the chief" if isinstance(maker, Ordered) else maker
            room = sharing.window - sum(isinstance(each, Ordered) for _, each in taken)
            while room > 0 and (helper := sharing.with_room()) and (upcoming := next(jobs, None)):
                taken.append((upcoming, sharing.order(helper, upcoming)))
                room -= 1
            if not taken and (upcoming := next(jobs, None)):
                taken.append((upcoming, "the chief"))
            if not taken:
                return
            job, maker = taken.popleft()
            if maker == "its processes":
                batch = _or_failed(next, from_its_processes)
            else:
                made = sharing.collect(maker) if isinstance(maker, Ordered) else None
                batch = made.batch if made else _or_failed(source.batch, *job)
                if loader.pin_memory and torch.cuda.is_available():
                    batch = internals.pin_memory(batch)
            waited = time.monotonic() - began
            self._host.meter.note(waited, made.seconds if made else waited)
            if not isinstance(batch, _Failed):
                sharing.admit(self._host.makers, loader, job, batch)
            yield batch

    def _from_pytorch(self) -> Iterator[Any]:
        batches = self._host.stock_iterator(self._inner())
        return itertools.starmap(received, batches) if self._loader.num_workers else batches

    def _inner(self) -> Any:
        loader, lasting = self._loader, self._lasting
        if lasting.inner is None or not loader.persistent_workers:
            lasting.inner = copy.copy(loader)
            changes: dict[str, Any] = {"in_order": True}
            if loader.num_workers:
                changes["collate_fn"] = CollateInAProcess(loader.collate_fn)
            if not self._is_a_stream:
                changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = lasting.jobs
            vars(lasting.inner).update(changes)
        vars(lasting.inner)["generator"] = torch.Generator().manual_seed(self._record.key)
        return lasting.inner


def _surviving_errors(batches: Iterator[Any]) -> Iterator[Any]:
    end = object()
    while (batch := _or_failed(next, batches, end)) is not end:
        yield batch


def _with_keys(items: Iterator[Any], key: int) -> Iterator[Any]:
    for number in itertools.count():
        with modes.keyed(derive(key, number)):
            item = list(itertools.islice(items, 1))
        if not item:
            return
        yield item.pop()


def _is_plain(sampler: Any) -> bool:
    """Whether its order is settled by its first draw. One of the script's might follow training."""
    if type(sampler) in (list, tuple, range):
        return True
    inner = [
        vars(sampler)[name]
        for name in ("sampler", "batch_sampler")
        if name in getattr(sampler, "__dict__", ())
    ]
    is_a_librarys = type(sampler).__module__.partition(".")[0] in _PACKAGES_OF_PLAIN_SAMPLERS
    return is_a_librarys and hasattr(sampler, "__len__") and all(map(_is_plain, inner))
