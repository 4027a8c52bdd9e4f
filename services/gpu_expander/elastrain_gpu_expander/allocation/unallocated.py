"""The devices that are not yet allocated, by type: whole ones, and what is left of those that hold shares."""

import bisect
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from elastrain_gpu_expander.model.cluster_index import ClusterIndex
from elastrain_gpu_expander.model.snapshot import Device, Job, Worker

_MOST_TO_TRY = 64


@dataclass(eq=False, slots=True)
class _Card:
    """A device that has been broken into. Until a running worker claims it, it is no device in particular."""

    type: str
    offered_bytes: int
    device_id: str = ""
    granted_bytes: int = 0
    job_ids: set[str] = field(default_factory=set)
    has_newcomer: bool = False
    is_listed: bool = False
    left_bytes: int = field(init=False)
    """It is the key of every search, and so is kept and not computed."""

    def __post_init__(self) -> None:
        self.left_bytes = self.offered_bytes


_left_on = attrgetter("left_bytes")


class Unallocated:
    def __init__(self, index: ClusterIndex) -> None:
        self._index = index
        self._jobs_per_card = index.cluster.jobs_per_card
        self._whole = dict(index.devices)
        self._cards: dict[str, _Card] = {}
        self._open: dict[str, list[_Card]] = {name: [] for name in index.devices}
        """Those that can take another job, the fullest first."""
        for device in index.crowded_out:
            self._whole[device.type] -= 1
            self._cards[device.id] = _Card(device.type, device.offered_bytes or 0, device.id)
            self._list(self._cards[device.id])

    @property
    def has_whole_devices(self) -> bool:
        return max(self._whole.values(), default=0) > 0

    def devices_left(self, job: Job, pool: Sequence[str]) -> int:
        """Exact for a job that takes only whole devices, and otherwise an upper bound."""
        left = (
            self._whole.get(pool[0], 0) if len(pool) == 1 else sum(self._whole.get(name, 0) for name in pool)
        )
        if self._index.is_plain(job):
            return left
        left += len(job.staying) * job.gpus
        for name in pool:
            left += len(self._open.get(name, ())) - self._first_with_room(job, name)
        return left

    def hold(self, job: Job, worker: Worker) -> None:
        """Take out what a worker has, and will keep whatever is allocated."""
        for device in map(self._index.device.__getitem__, worker.device_ids):
            if card := self._cards.get(device.id):
                self._put(job, card, worker.share_bytes)
                continue
            self._whole[device.type] -= 1
            if worker.shared:
                self._put(job, _Card(device.type, 0), worker.grant_bytes, device)

    def take(
        self, job: Job, had: int, size: int, pool: Sequence[str], allocated: dict[str, int]
    ) -> dict[str, int] | None:
        """The devices by type that bring a job from `had` workers, with `allocated` ones, to `size`."""
        if self._index.is_plain(job):
            return self._take_whole(job, (size - had) * job.gpus, pool, allocated)
        whole, picks = dict(self._whole), dict[_Card, tuple[Device | None, int]]()
        staying = self._index.most_missed_first(job)[had:size]
        missing = (size - had) * job.gpus
        for worker in filter(self._index.is_open, staying):
            for device in map(self._index.device.__getitem__, worker.device_ids):
                if device.type not in pool:
                    continue
                card = self._cards.get(device.id) or self._unclaimed(job, worker, device, picks)
                if card is None:
                    if not whole[device.type]:  # it has to leave this card, even if it would fit on another
                        return None
                    whole[device.type] -= 1
                    card = _Card(device.type, device.offered_bytes or 0)
                elif card.device_id and not self._keeps(job, worker, card):
                    continue
                picks[card] = device, worker.share_bytes
        for name in pool if len(picks) < missing else ():
            share = self._index.share_bytes(job, name)
            with_room = self._open.get(name, [])[self._first_with_room(job, name) :]
            others = (card for card in with_room if job.id not in card.job_ids and card not in picks)
            picks |= dict.fromkeys(list(islice(others, missing - len(picks))), (None, share))
        for name in pool:
            for _ in range(min(missing - len(picks), whole.get(name, 0))):
                whole[name] -= 1
                offer = self._index.roomiest[name].offered_bytes or 0
                picks[_Card(name, offer)] = None, self._index.share_bytes(job, name)
        if len(picks) < missing:
            return None
        self._whole = whole
        for card, (claimed, share) in picks.items():
            self._put(job, card, share, claimed)
            card.has_newcomer |= claimed is None
        taken: dict[str, int] = {}
        for card in picks:
            taken[card.type] = taken.get(card.type, 0) + 1
        return taken

    def _take_whole(
        self, job: Job, devices: int, pool: Sequence[str], allocated: dict[str, int]
    ) -> dict[str, int]:
        if len(pool) == 1 and 0 < devices <= self._whole.get(pool[0], 0):
            self._whole[pool[0]] -= devices
            return {pool[0]: devices}
        taken: Counter[str] = Counter()
        held = Counter(map(self._index.type_under, job.staying))
        for limit in (held, None):  # of a mix, first the types that it has, and its chief's before all
            for name in pool if limit is None else [name for name in limit if name in pool]:
                most = devices if limit is None else limit.get(name, 0) * job.gpus - allocated.get(name, 0)
                if (count := min(devices, most, self._whole.get(name, 0))) > 0:
                    self._whole[name] -= count
                    taken[name] += count
                    devices -= count
        return taken

    def _unclaimed(self, job: Job, worker: Worker, device: Device, picked: Container[_Card]) -> _Card | None:
        """A card of newcomers that would all fit on this worker's device, beside it."""
        if not worker.shared:
            return None
        room = (device.offered_bytes or 0) - worker.grant_bytes
        for card in islice(reversed(self._open[device.type]), _MOST_TO_TRY):
            is_apart = job.id not in card.job_ids and card not in picked
            if not card.device_id and is_apart and card.granted_bytes <= room:
                return card
        return None

    def _keeps(self, job: Job, worker: Worker, card: _Card) -> bool:
        """Running workers stay together even where the offer has fallen below their grants."""
        has_room = len(card.job_ids) < self._jobs_per_card and worker.grant_bytes <= card.left_bytes
        return job.id not in card.job_ids and (not card.has_newcomer or (worker.shared and has_room))

    def _first_with_room(self, job: Job, name: str) -> int:
        cards, share = self._open.get(name, []), self._index.share_bytes(job, name)
        return bisect.bisect_left(cards, share, key=_left_on) if share else len(cards)

    def _put(self, job: Job, card: _Card, share_bytes: int, claimed: Device | None = None) -> None:
        """A `share_bytes` of 0 takes all of it."""
        cards = self._open[card.type]
        if card.is_listed:
            del cards[cards.index(card, bisect.bisect_left(cards, card.left_bytes, key=_left_on))]
        if claimed:
            card.device_id, card.offered_bytes = claimed.id, claimed.offered_bytes or 0
            self._cards[claimed.id] = card
        card.granted_bytes += share_bytes or card.offered_bytes
        card.left_bytes = card.offered_bytes - card.granted_bytes
        card.job_ids.add(job.id)
        self._list(card)

    def _list(self, card: _Card) -> None:
        card.is_listed = len(card.job_ids) < self._jobs_per_card and card.left_bytes > 0
        if card.is_listed:
            bisect.insort(self._open[card.type], card, key=_left_on)
