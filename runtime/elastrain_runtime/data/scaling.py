"""How many data workers would help a job, from the time that its trainers wait for input."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

STARVED = 0.05
"""The share of time spent waiting above which more data workers are asked for."""

_SHORTEST_WINDOW_SECONDS = 1.5
_CALM_WINDOWS = 4
_HEADROOM = 1.05
_FIRST_HOLD_SECONDS = 60.0
_LONGEST_HOLD_SECONDS = 3600.0


class Reading(NamedTuple):
    """Totals so far."""

    at: float = 0.0
    batches: int = 0
    waited_seconds: float = 0.0
    work_seconds: float = 0.0
    """How long one process would have taken to make those batches."""


class Meter:
    """The training thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self.reading = Reading()

    def note(self, waited_seconds: float, work_seconds: float, batches: int = 1) -> None:
        _, count, waited, work = self.reading
        self.reading = Reading(
            time.monotonic(), count + batches, waited + waited_seconds, work + work_seconds
        )


@dataclass(frozen=True)
class Window:
    """Some seconds of training with the same trainers and data workers."""

    at: float
    trainers: int
    data_workers: int
    wait_fraction: float
    batches_per_second: float
    load: float
    """How many processes it takes to make batches at that rate."""


def window_between(start: Reading, end: Reading, trainers: int, data_workers: int) -> Window | None:
    """None while it is too short to judge by. Batches arrive in bursts, one from each process."""
    seconds, batches = end.at - start.at, end.batches - start.batches
    if seconds < _SHORTEST_WINDOW_SECONDS or batches < 4 * (trainers + data_workers):
        return None
    wait = min((end.waited_seconds - start.waited_seconds) / seconds, 1.0)
    load = (end.work_seconds - start.work_seconds) / seconds
    return Window(end.at, trainers, data_workers, wait, batches / seconds, load)


@dataclass(frozen=True)
class Wish:
    data_workers: int = 0
    before_growth: Window | None = None
    """What the added data workers have to improve on."""
    calm_needs: tuple[int, ...] = ()
    """How many were needed in each of the last windows, while there were too many."""
    has_shrunk: bool = False
    grows_after: float = 0.0
    shrinks_after: float = 0.0
    hold_seconds: float = _FIRST_HOLD_SECONDS
    """A change that had to be taken back is not tried again for this long. It doubles each time."""


def decide(wish: Wish, window: Window, most: int) -> Wish:
    """`most` is the top of the job's range."""
    before = wish.before_growth
    if before and before.trainers != window.trainers:
        wish = replace(wish, before_growth=None)
    elif before and window.data_workers > before.data_workers:
        wish = replace(wish, before_growth=None)
        useful = _useful(before, window)
        if window.wait_fraction > STARVED and useful < (before.data_workers + window.data_workers) / 2:
            # Something else is the limit, such as a disk or cores that are shared.
            return _held(
                replace(wish, data_workers=math.ceil(useful), grows_after=window.at + wish.hold_seconds)
            )
    if window.wait_fraction > STARVED:
        return _grown(replace(wish, calm_needs=()), window, most)
    return _shrunk(wish, window)


def _useful(before: Window, after: Window) -> float:
    """How many data workers the gain in speed accounts for. A gain under a tenth may be noise."""
    gain = after.batches_per_second / before.batches_per_second
    makers = before.trainers + before.data_workers
    is_noise = gain < 1 + min(0.1, 0.5 * (after.data_workers - before.data_workers) / makers)
    return before.data_workers if is_noise else makers * gain - before.trainers


def _grown(wish: Wish, window: Window, most: int) -> Wish:
    """While trainers wait, every process makes batches flat out. So speed follows their number."""
    makers = window.trainers + window.data_workers
    enough = math.ceil(makers / max(1 - window.wait_fraction, 0.2) - window.trainers)
    wanted = min(enough, most)
    # A wish that the cluster has not met yet stands, whatever noise the next window brings.
    if (
        window.at < wish.grows_after
        or wanted <= window.data_workers
        or wish.data_workers > window.data_workers
    ):
        return wish
    if wish.has_shrunk:
        wish = _held(replace(wish, has_shrunk=False, shrinks_after=window.at + wish.hold_seconds))
    return replace(wish, data_workers=wanted, before_growth=window)


def _shrunk(wish: Wish, window: Window) -> Wish:
    needed = max(math.ceil(window.load * _HEADROOM - window.trainers), 0)
    if needed >= wish.data_workers or window.at < wish.shrinks_after:
        return replace(wish, calm_needs=())
    needs = (*wish.calm_needs, needed)
    if len(needs) < _CALM_WINDOWS:
        return replace(wish, calm_needs=needs)
    return replace(wish, data_workers=max(needs), calm_needs=(), has_shrunk=True, before_growth=None)


def _held(wish: Wish) -> Wish:
    return replace(wish, hold_seconds=min(2 * wish.hold_seconds, _LONGEST_HOLD_SECONDS))


class Scaler:
    """Cuts a meter's readings into windows, and decides after each."""

    def __init__(self, most: int, present: int) -> None:
        self._most = most
        self._start: Reading | None = None
        self._setting: object = None
        self._has_settled = False
        self.wish = Wish(present)
        self.wait_fraction = 0.0

    def observe(
        self, meter: Meter, trainers: int, data_workers: int, starting: int, *, may_change: bool
    ) -> None:
        """The first window after a change holds the change itself, so nothing is decided by it."""
        reading, setting = meter.reading, (meter, trainers, data_workers)
        if setting != self._setting or self._start is None or not self._start.batches:
            self._setting, self._start, self._has_settled = setting, reading, False
        elif window := window_between(self._start, reading, trainers, data_workers):
            if may_change and self._has_settled and not starting:
                self.wish = decide(self.wish, window, self._most)
            self._start, self._has_settled, self.wait_fraction = reading, True, window.wait_fraction
