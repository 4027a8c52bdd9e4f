"""Another worker's side of training together. It only lends its device: see `team` for the protocol."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain.training.batches import Batch, Place, Share, deserialize
from elastrain.training.channel import Channel, Message, readable
from elastrain.training.engine import Engine, LinkError
from elastrain.training.gloo_engine import GlooEngine
from elastrain.training.lobby import silence_seconds
from elastrain.training.preparation import Prepared
from elastrain.training.split_step import SplitStep
from elastrain.training.tree_sum import finish_sum

_BEAT_SECONDS = 1.0
_IDLE_EXIT_SECONDS = 0.5

_FAREWELLS = ("finished", "leave", "decline")


class _Interrupted(Exception):
    """The chief gave up on what it had asked, and has sent this instead."""

    def __init__(self, command: Message) -> None:
        self.command = command


class _LacksRows(LinkError):
    """The chief will make them from now on. If the script is at fault, it then meets the same error."""


def warm_up(prepared: Prepared, code: SplitStep) -> None:
    """A graph's first run is slow, so it comes before the pause. The chief's state then replaces ours."""
    sample = prepared.batches.sample()
    subtrees, reports = code.compute(
        sample, 0, 0, code.totals(sample, code.spans(len(sample))), code.parts, 0
    )
    code.commit(subtrees[0], reports[0])


class Membership:
    """One connection to one chief."""

    def __init__(
        self, prepared: Prepared, code: SplitStep, channel: Channel, host: str, was_warned: Callable[[], bool]
    ) -> None:
        self._prepared, self._code, self._channel, self._host = prepared, code, channel, host
        self._was_warned = was_warned
        self._engine: Engine | None = None
        self._generation = 0
        self._next_step: int | None = None  # known once we hold the chief's state
        self._computing = False

    def serve(self) -> Message:
        """Follow commands, and return the farewell. Losing the chief counts as "finished"."""
        with self._beating():
            command = self._next_command()
            while command.kind not in _FAREWELLS:
                self._generation = command.fields["generation"]
                try:
                    if command.kind == "regroup":
                        self._regroup(command)
                    elif command.kind == "step":
                        self._step(command)
                    elif command.kind == "measure":
                        self._measure(command)
                except _Interrupted as interruption:
                    command = interruption.command
                    continue
                except LinkError as error:
                    self._engine = self._next_step = None
                    with contextlib.suppress(LinkError):
                        self._say("failed", error=str(error)[:200], lacks_rows=isinstance(error, _LacksRows))
                command = self._next_command()
        self._engine = None
        return command

    def _regroup(self, command: Message) -> None:
        copy = False

        def swap_addresses(own: bytes) -> Sequence[bytes]:
            nonlocal copy
            self._say("address", own, step=self._next_step)
            fields = self._expect("addresses").fields
            copy = fields["copy"]
            return [bytes.fromhex(address) for address in fields["addresses"]]

        self._engine = None
        rank, size = command.fields["rank"], command.fields["size"]
        self._engine = GlooEngine(rank, size, self._host, swap_addresses, silence_seconds())
        if copy:
            self._receive_state(self._engine, self._prepared.shared.everything)

    def _step(self, command: Message) -> None:
        fields, code = command.fields, self._code
        meter = self._prepared.inputs.meter
        waited_before = meter.reading.waited_seconds
        with self._computing_with(fields["edits"]) as engine:
            if "sizes" not in fields:
                batch = self._own_rows(fields, Share.of(code.parts, engine.size, engine.rank))
            else:
                own_rows = deserialize(command.payload, fields["sizes"])
                batch = Batch(own_rows, np.arange(fields["rows"]) - fields["first_row"])
            totals = np.array(fields["totals"])
            subtrees, reports = code.compute(
                batch, fields["seed"], fields["step"], totals, engine.size, engine.rank
            )
        waited = meter.reading.waited_seconds - waited_before
        self._say("computed", reports.tobytes(), waited=waited, leaving=self._was_warned())
        self._next_step = fields["step"]
        self._expect("reduce")
        code.commit(finish_sum(code.parts, subtrees, engine), np.zeros(code.report_length))
        self._next_step = fields["step"] + 1

    def _own_rows(self, fields: dict[str, Any], share: Share) -> Batch:
        self._prepared.inputs.remotes.use(map(tuple, fields["data_workers"]), are_trainers=False)
        try:
            batch = self._prepared.batches.batch(fields["seed"], Place(*fields["place"]), share)
        except tf.errors.ResourceExhaustedError:
            raise
        except Exception as error:
            traceback.print_exc()
            raise _LacksRows(type(error).__name__) from None
        if batch is None or len(batch) != fields["rows"]:
            raise _LacksRows("its input ends elsewhere")
        return batch

    def _measure(self, command: Message) -> None:
        assert self._prepared.validation is not None
        with self._computing_with(command.fields["edits"]):
            arrays = deserialize(command.payload, command.fields["sizes"])
            measured = self._prepared.validation.step.measure(Batch(arrays)).tobytes() if arrays else b""
        self._say("computed", measured, waited=0.0, leaving=self._was_warned())

    @contextlib.contextmanager
    def _computing_with(self, edits: list[int]) -> Iterator[Engine]:
        if self._engine is None:
            raise LinkError("not connected")
        self._computing = True
        try:
            self._receive_state(self._engine, edits)
            yield self._engine
        finally:
            self._computing = False

    def _receive_state(self, engine: Engine, indexes: Iterable[int]) -> None:
        data = np.empty(self._prepared.shared.size_bytes(indexes), np.uint8)
        engine.broadcast(data)
        self._prepared.shared.unpack(data, indexes)

    def _expect(self, kind: str) -> Message:
        command = self._next_command()
        if command.kind != kind:
            raise _Interrupted(command)
        return command

    def _next_command(self) -> Message:
        """A warned member stays for the chief's farewell, unless the chief is busy elsewhere."""
        try:
            while not readable([self._channel], _IDLE_EXIT_SECONDS):
                if self._was_warned():
                    return Message("leave", {}, bytearray())
            return self._channel.receive()
        except LinkError:
            return Message("finished", {}, bytearray())

    def _say(self, kind: str, payload: bytes = b"", **fields: object) -> None:
        self._channel.send(kind, payload, generation=self._generation, **fields)

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            with contextlib.suppress(LinkError):
                while not done.wait(_BEAT_SECONDS):
                    if self._computing:
                        self._say("beat")

        threading.Thread(target=beat, name="beat", daemon=True).start()
        try:
            yield
        finally:
            done.set()
