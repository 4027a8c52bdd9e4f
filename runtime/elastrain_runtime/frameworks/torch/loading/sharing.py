"""Has data workers make a loader's batches, once each has made a trial batch with the chief's bits."""

import contextlib
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from elastrain_runtime.core.errors import LinkLost, cause_of
from elastrain_runtime.data.code import Original
from elastrain_runtime.data.data_files import DataFiles
from elastrain_runtime.data.makers import Maker, Makers, Reply
from elastrain_runtime.data.recipe import Order, Recipe
from elastrain_runtime.frameworks.torch import tensors
from elastrain_runtime.frameworks.torch.loading import making
from elastrain_runtime.frameworks.torch.loading.making import Keyed, Source, StaysWithTheChief

_ORDERS_IN_HAND = 2
_LEAST_PATIENCE_SECONDS = 0.25


class Ordered(NamedTuple):
    maker: Maker
    reply: Future[Reply]


class Made(NamedTuple):
    batch: Any
    seconds: float


@dataclass
class _Standing:
    recipe: Recipe
    reply: Future[Reply]
    """To the recipe, and then to the trial."""
    trial_digest: str = ""
    has_passed: bool = False


class Sharing:
    """Of one loader. Only the thread that iterates uses it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._original: Original | None = None
        self._recipe: Recipe | None = None
        self._standings: dict[Maker, _Standing] = {}
        self._unanswered: list[Ordered] = []
        self._seconds = 0.0
        self.refusal = ""
        """Why data workers cannot help, as a clause."""

    def has_changed(self, *, is_between_passes: bool) -> bool:
        """Whether the script has changed the dataset, which voids all orders."""
        try:
            if not (self._original and self._original.has_changed(thoroughly=is_between_passes)):
                return False
        except Exception as error:
            self._refuse(f"its dataset can no longer be pickled ({cause_of(error)})")
        if not is_between_passes:
            self._refuse("its dataset changes within an epoch")
        self._original = self._recipe = None
        for standing in self._standings.values():
            standing.has_passed = False
        return True

    def admit(self, makers: Makers, loader: Any, job: Keyed, batch: Any) -> None:
        """Takes each data worker one step towards getting orders. `batch` is the trial, if one is due."""
        present = [each for each in makers.present if each.is_data_worker]
        self._standings = {maker: each for maker, each in self._standings.items() if maker in present}
        with contextlib.suppress(LinkLost):
            for maker in present:
                if self.refusal or not (recipe := self._recipe_of(loader)):
                    return
                standing = self._standings.get(maker)
                if standing is None or standing.recipe is not recipe:
                    loading = maker.load(self._name, recipe, standing.recipe if standing else None)
                    self._standings[maker] = _Standing(recipe, loading)
                elif (
                    standing.reply.done()
                    and not standing.has_passed
                    and self._is_good(standing.reply.result())
                ):
                    self._try(maker, standing, job, batch)

    def with_room(self) -> Maker | None:
        self._unanswered = [each for each in self._unanswered if not each.reply.done()]
        ready = (
            m for m, each in self._standings.items() if each.has_passed and m.rests_until < time.monotonic()
        )
        loads = {m: sum(each.maker is m for each in self._unanswered) for m in ready if not m.is_lost}
        return min((m for m in loads if loads[m] < _ORDERS_IN_HAND), key=loads.__getitem__, default=None)

    @property
    def window(self) -> int:
        """How many batches may be on their way or waiting."""
        return (_ORDERS_IN_HAND + 1) * len(self._standings)

    def order(self, maker: Maker, job: Keyed, *, is_trial: bool = False) -> Ordered:
        order = Order({"key": job.key, "is_trial": is_trial}, [tensors.packed(job.indexes)])
        self._unanswered.append(Ordered(maker, maker.make(self._name, order)))
        return self._unanswered[-1]

    def collect(self, ordered: Ordered) -> Made | None:
        """None if the chief has to make it."""
        try:
            reply = ordered.reply.result(max(2 * _ORDERS_IN_HAND * self._seconds, _LEAST_PATIENCE_SECONDS))
        except (TimeoutError, LinkLost):
            ordered.maker.rest()
            return None
        if not self._is_good(reply):
            return None
        return Made(making.received(*map(tensors.unpacked, reply.batch)), reply.seconds)

    def _try(self, maker: Maker, standing: _Standing, job: Keyed, batch: Any) -> None:
        if not standing.trial_digest:
            standing.reply = self.order(maker, job, is_trial=True).reply
            standing.trial_digest = making.digest_of(batch)
        elif making.digest_of(tensors.unpacked(standing.reply.result().batch[0])) == standing.trial_digest:
            standing.has_passed = True
        else:
            self._refuse("a data worker's trial batch differs from the chief's")

    def _is_good(self, reply: Reply) -> bool:
        if reply.has_changed:
            self._refuse("its dataset keeps state, which other workers would lose")
        elif reply.error:
            self._refuse(f"a data worker could not make a batch of it ({reply.error})")
        self._seconds = max(reply.seconds, 0.9 * self._seconds)
        return not reply.error

    def _recipe_of(self, loader: Any) -> Recipe | None:
        if self._recipe is None:
            try:
                original = Original(tuple(Source.of(loader)), making.rule)
                if original.pickled.generators:
                    raise StaysWithTheChief("its dataset has a random generator of its own")
                (files := DataFiles()).add(original.pickled.texts())
                if path := files.made_by_the_script:
                    raise StaysWithTheChief(f"it reads {path}, which the script wrote and other workers lack")
                settings, parts = original.export()
            except Exception as error:
                is_ours = isinstance(error, StaysWithTheChief)
                self._refuse(str(error) if is_ours else f"its dataset cannot be pickled ({cause_of(error)})")
                return None
            threads = 1 if loader.num_workers else torch.get_num_threads()
            self._original, self._recipe = (
                original,
                Recipe(making.LOADER, settings | {"threads": threads}, parts, 1),
            )
        return self._recipe

    def _refuse(self, why: str) -> None:
        self.refusal = self.refusal or why
        for maker in self._standings:
            maker.forget(self._name)
        self._standings, self._original = {}, None
