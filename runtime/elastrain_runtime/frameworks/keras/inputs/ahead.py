"""Batches that can be made in any order, and so are made ahead of time, by whichever process has room."""

import time
from dataclasses import replace
from typing import Any, Protocol

from elastrain_runtime.core.errors import cause_of
from elastrain_runtime.core.link import Array, Header
from elastrain_runtime.data import feed
from elastrain_runtime.data.code import Copy, Original
from elastrain_runtime.data.feed import Feed, Offer
from elastrain_runtime.data.generators import restore, states_of
from elastrain_runtime.data.place import Course
from elastrain_runtime.data.recipe import Order, Recipe, StateChanged, digest_of
from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.batches import Batch, Layout, Place
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable
from elastrain_runtime.frameworks.keras.inputs.pickling import rule
from elastrain_runtime.frameworks.keras.inputs.reader import Reader, Setting, Snapshot

_KEEPS_STATE = "its Python code keeps state, which other workers would lose"


class Source(feed.Source, Protocol):
    layout: Layout
    count: int | None
    cut: str
    """How its work is shared out, as a clause."""
    python: Any
    """The script's objects that it calls, or None."""
    has_epoch_hooks: bool
    loader: str

    def use(self, code: Original | Copy) -> None:
        """What `make` calls from here on. With the original, it makes one row after another."""

    def trial(self) -> Order | None:
        """For the first batch, under no seed."""

    def export(self) -> tuple[Header, dict[str, Array]]:
        """Its recipe, less the Python code."""

    def texts(self) -> list[str]: ...

    def digest(self) -> str:
        """Of the data that can be compared without preparing it."""

    def run_hook(self, action: str, is_first: bool) -> None: ...

    def settle(self, seed: int, snapshot: Snapshot | None) -> None:
        """Goes from the order of the trial to that of training, in which a snapshot may have left it."""

    def snapshot(self) -> Snapshot: ...

    def close(self, rounds: int) -> None:
        """Leaves the script's objects as so many rounds of plain Keras would."""


class Ahead(Reader):
    def __init__(self, source: Source, course: Course, name: str, setting: Setting) -> None:
        """Raises Uncuttable, or what the script's code raises for the first batch."""
        super().__init__(name, setting)
        self.source, self.runs_python = source, source.python is not None
        self._feed = Feed(name, setting.seed, source, course, setting.makers, setting.meter)
        self._original: Original | None = None
        self._copied: tuple[Header, dict[str, Array]] = {}, {}
        self._in_order_because = self._unsent_because = ""
        self._seen_holds = -1
        self._trial: tuple[Order, str] | None = None
        self._rounds = 0
        self._has_begun = self._is_within_an_epoch = False
        try:
            self._try()
        except BaseException:
            self._feed.close()
            raise

    @property
    def sentence(self) -> str:  # type: ignore[override]
        if why := self._in_order_because:
            return f"The chief alone reads the {self.name} input, in order, because {why}."
        sentence = f"The {self.name} input {self.source.cut}."
        if why := self._unsent_because or self._feed.refusal:
            who = "It stays with the chief" if not self.can_use_data_workers else "Some workers cannot help"
            return f"{sentence} {who}, because {why}."
        return sentence

    @property
    def can_use_data_workers(self) -> bool:  # type: ignore[override]
        is_kept = self._in_order_because or self._unsent_because or self._feed.is_refused_by_all
        return bool(self.source.lanes) and not is_kept

    def batch(self, place: Place) -> Batch | None:
        self._rounds = max(self._rounds, place.round + 1)
        if not self._in_order_because:
            self._follow_the_script()
        self._is_within_an_epoch = True
        if not self._in_order_because:
            try:
                if self._feed.offer is None and self.can_use_data_workers and self.setting.makers.present:
                    self._offer()
                arrays = self._feed.take(place)
                return None if arrays is None else Batch(arrays)
            except Exception as error:
                if not self.runs_python:
                    raise
                # If the error is the script's own, its own objects raise it again.
                self._go_in_order(error)
        return self._read_in_order(place)

    def begin_epoch(self) -> None:
        self._run_hook("begin")
        self._has_begun = True

    def end_epoch(self, epoch: int) -> None:
        self._run_hook("end")

    def repeat(self, action: str, place: Place) -> None:
        if action == "read" and not self._in_order_because:
            self._go_in_order(StateChanged())
        super().repeat(action, place)

    def snapshot(self) -> Snapshot:
        return {"rounds": self._rounds} | self.source.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self._feed.clear()
        self._rounds = snapshot.get("rounds", 0)
        self.source.settle(self.setting.seed, snapshot)

    def proof(self) -> str:
        if self.runs_python and not self._in_order_because:
            self._follow_the_script()
        if not self.runs_python or self._in_order_because:
            return ""
        try:
            return self._tried()[1]
        except Exception:  # `batch` finds out whose fault it is
            return ""

    def close(self) -> None:
        self._feed.close()
        self.source.close(self._rounds)

    def _try(self) -> None:
        """On a copy, so that the script's objects are as they were if they have to be read in order."""
        source, texts = self.source, self.source.texts()
        eager_seeds = internals.eager_seed_generators()
        before = states_of(eager_seeds)
        try:
            if self.runs_python:
                self._copy()
            first_batch = self._tried()[1]
            if self.runs_python:
                self._trial = None
                if (self._tried()[1], states_of(eager_seeds)) != (first_batch, before):
                    raise Uncuttable("its Python code draws from TensorFlow, or gives one batch in two ways")
        except StateChanged:
            raise Uncuttable(_KEEPS_STATE) from None
        finally:
            restore(eager_seeds, before)
        self.layout, self.count = source.layout, source.count
        self.marks = {"number of batches": self.count, "data": source.digest(), "first batch": first_batch}
        if self._original:
            self.marks["arrays"] = self._original.checksums
            texts += self._original.pickled.texts()
        self.files.add(texts)
        if source.lanes and (path := self.files.made_by_the_script):
            self._unsent_because = f"it reads {path}, which the script wrote and other workers lack"
        source.settle(self.setting.seed, None)

    def _copy(self) -> None:
        try:
            self._original = Original(self.source.python, rule)
            self._copied = self._original.export()
            copy = Copy(*self._copied, rule, self.setting.generators)
        except Uncuttable:
            raise
        except Exception as error:
            raise Uncuttable(f"its Python code cannot be pickled ({cause_of(error)})") from None
        self.source.use(copy)

    def _follow_the_script(self) -> None:
        """Callbacks and hooks may have changed what the Python code reads."""
        generators, is_within_an_epoch = self.setting.generators, self._is_within_an_epoch
        if self._original is None or (self._seen_holds == generators.holds and is_within_an_epoch):
            return
        try:
            if self._original.has_changed(thoroughly=not is_within_an_epoch):
                self._feed.clear()
                self._feed.offer = self._trial = None
                self._feed.course = replace(self._feed.course, epochs=0)
                self._copy()
                if is_within_an_epoch:
                    self._feed.looks_ahead = False
                    self._unsent_because = "a callback changes what its Python code reads within an epoch"
                else:
                    self._tried()
        except Exception as error:
            self._go_in_order(error)
        self._seen_holds = generators.holds

    def _tried(self) -> tuple[Order, str]:
        """With the digest of its batch, by the Python code as it is now. The feed must be idle."""
        if self._trial is None:
            if (order := self.source.trial()) is None:
                raise Uncuttable("it is empty")
            self._trial = order, digest_of(self.source.make(order) if self.source.lanes else order.element)
        return self._trial

    def _offer(self) -> None:
        order, digest = self._tried()
        try:
            settings, parts = self.source.export()
            sent = self.source.for_sending(order)
        except Exception as error:
            self._unsent_because = f"it cannot be sent ({cause_of(error)})"
        else:
            recipe = Recipe(
                self.source.loader, settings | self._copied[0], parts | self._copied[1], self.source.lanes
            )
            self._feed.offer = Offer(recipe, sent, digest)

    def _go_in_order(self, error: Exception) -> None:
        """Batches keep their keys, so it makes no difference at which one this happens."""
        self._feed.clear()
        self._feed.offer = None
        if isinstance(error, StateChanged | Uncuttable):
            self._in_order_because = str(error) or _KEEPS_STATE
        else:
            self._in_order_because = f"a copy of its Python code fails ({cause_of(error)})"
        self._seen_holds = -1

    def _read_in_order(self, place: Place) -> Batch | None:
        assert self._original
        began = time.monotonic()
        with self.setting.log.noting(self.name, "read", place.round, place.index):
            if self._seen_holds < 0 or place.index == 0:
                self._seen_holds = 0
                self._original.find_generators()
                self.source.use(self._original)
            order = self.source.order(self.setting.seed, place)
            batch = order and Batch(self.source.make(order))
        self.setting.meter.note(time.monotonic() - began, 0.0)
        return batch

    def _run_hook(self, action: str) -> None:
        self._is_within_an_epoch = False
        if self.source.has_epoch_hooks:
            self._feed.clear()
            with self.setting.log.noting(self.name, action):
                self.source.run_hook(action, is_first=not self._has_begun)
            self._seen_holds = -1
