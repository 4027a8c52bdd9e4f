"""A job's utility: the value of each shape to it. Sizes are chosen to raise the sum of these values."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from elastrain_gpu_expander.model.caching import cached_property
from elastrain_gpu_expander.model.snapshot import Job, Worker
from elastrain_gpu_expander.model.throughput import Shape, mix

# A job's cost is the seconds to its end, plus its devices' seconds at this price, at its cheapest size.
_DEVICE_PRICE = 0.75
# A shape's value is (cost / seconds to the end in that shape) to this power. Near 1, a device goes to the job
# that makes the most of it. A little above, a job that scales well is run through, not spread thinly.
_SPEED_POWER = 1.17
# That is weighed by the cost to this power, so short jobs go first, unless they scale badly.
_POWER = -0.25
# The weight doubles once a job is set to take this many times as long as it would alone.
_FAIR_SLOWDOWN = 8.0
_MOST_AGEING = 30.0
_SHORTEST_SECONDS = 30.0
# A job of unknown length is taken to need as much again as it has had, and this much more, on one worker.
_GUESS_SECONDS = 3600.0
# A change has to gain this much beyond its pause, so that noise moves nothing.
_HYSTERESIS = 1.07
_MOST_ADDED_TO_A_MIX = 16  # in one decision


class Utility:
    def __init__(self, job: Job, type_of: Mapping[str, str], widest_node: int, now: float) -> None:
        self.job = job
        self._now = now
        self._type_of = type_of
        self._mixed_ladders: dict[str, list[tuple[int, float]]] = {}
        self._parts = job.logical_workers if job.live and not job.speeds.sizes else 0
        self.per_node = max(widest_node // job.gpus, 1) if job.gpus else job.max_workers
        self.present = self._shape_of(job.staying) if job.staying else None

    def ladder(self, device_type: str) -> list[tuple[int, float]]:
        job = self.job
        if not self._shares_by_speed(device_type):
            return job.speeds.ladder(
                device_type, job.min_workers, job.max_workers, self._parts, self.per_node
            )
        if device_type not in self._mixed_ladders:
            rungs = self._mixed_ladders[device_type] = []
            most = min(job.max_workers, len(job.staying) + _MOST_ADDED_TO_A_MIX)
            sizes = (n for n in range(job.min_workers + 1, most + 1) if n in (job.speeds.sizes or [n]))
            for size in (job.min_workers, *sizes):
                seconds = self.step_seconds(self.packed(device_type, size))
                if not rungs or seconds < rungs[-1][1]:
                    rungs.append((size, seconds))
        return self._mixed_ladders[device_type]

    def step_seconds(self, shape: Shape) -> float:
        """In a mix, it keeps the types that it has, and any further worker is on the slowest new one."""
        speeds = self.job.speeds
        if not self._shares_by_speed(shape.device_type):
            return speeds.step_seconds(shape, self._parts)
        pool = shape.device_type.split("+")
        held = [name for name in Counter(self._types_under(self.job.staying)).elements() if name in pool]
        new = [name for name in pool if name not in held] or pool
        slowest = max(new, key=lambda name: speeds.step_seconds(Shape(name, 1, 1), self._parts))
        types = (held + [slowest] * shape.workers)[: shape.workers]
        return speeds.shared_step_seconds(types, shape.nodes, self._parts)

    def step_seconds_on(self, workers: Sequence[Worker]) -> float:
        types, nodes = self._types_under(workers), len({worker.node for worker in workers})
        if self.job.live:
            return self.job.speeds.shared_step_seconds(types, nodes, self._parts)
        return self.job.speeds.step_seconds(Shape(mix(types), len(types), nodes), self._parts)

    def packed(self, device_type: str, workers: int) -> Shape:
        return Shape(device_type, workers, math.ceil(workers / self.per_node))

    @property
    def is_in_range(self) -> bool:
        return (
            self.present is not None and self.job.min_workers <= self.present.workers <= self.job.max_workers
        )

    @cached_property
    def present_value(self) -> float:
        return _HYSTERESIS * self._value(self._present_seconds, 0) if self.is_in_range else 0.0

    def value_of_change(self, step_seconds: float, meanwhile: float = math.inf) -> float:
        """`meanwhile` is the step time of the workers that train on while others start, if any do."""
        job = self.job
        if meanwhile < math.inf:
            delay = job.pause_seconds + job.start_seconds * max(1 - step_seconds / meanwhile, 0)
        else:  # a live job's other workers start only once its chief has reached fit
            delay = job.start_seconds * (2 if job.live else 1)
        return self._value(step_seconds, delay)

    def value_by_size(self, device_type: str) -> dict[int, float]:
        """For the sizes worth having, each on the fewest nodes, and for the size that it has."""
        meanwhile = self.meanwhile_in_place
        values = {
            size: self.value_of_change(seconds, meanwhile) for size, seconds in self.ladder(device_type)
        }
        if self.present:
            values[self.present.workers] = max(values.get(self.present.workers, 0), self.present_value)
        return values

    @property
    def meanwhile_in_place(self) -> float:
        return self._present_seconds if self.job.live else math.inf

    def cost_of_moving(self, *, whole: bool) -> float:
        seconds = self._present_seconds
        return max(self.present_value - self.value_of_change(seconds, math.inf if whole else seconds), 0)

    def seconds_left(self) -> float | None:
        """Until it gives up its devices, by its time limit or its measured speed."""
        job, bounds = self.job, []
        if job.seconds_allowed is not None:
            bounds.append(job.seconds_allowed)
        if job.steps_left is not None and job.speeds.measured and self.present:
            bounds.append(job.steps_left * self._present_seconds)
        return min(bounds, default=None)

    def _shape_of(self, workers: Sequence[Worker]) -> Shape:
        types = {self._type_of.get(device, "") for worker in workers for device in worker.device_ids}
        return Shape(mix(types), len(workers), len({worker.node for worker in workers}))

    def _shares_by_speed(self, device_type: str) -> bool:
        return "+" in device_type and self.job.live and bool(self.job.staying)

    def _types_under(self, workers: Sequence[Worker]) -> list[str]:
        return [self._type_of.get(w.device_ids[0], "") if w.device_ids else "" for w in workers]

    def _value(self, step_seconds: float, delay: float) -> float:
        return self._scale / math.pow(self._steps * step_seconds + delay + _SHORTEST_SECONDS, _SPEED_POWER)

    @cached_property
    def _scale(self) -> float:
        """The part of a value that is the same in every shape."""
        job = self.job
        # On the first type that it ran on, so that the weight does not depend on where it is.
        rungs = self.ladder(next(iter(job.speeds.measured)).device_type if job.speeds.measured else "")
        price = _DEVICE_PRICE * max(job.gpus, 1)
        step_cost = min([(1 + price * size) * seconds for size, seconds in rungs])
        scale = math.pow(self._steps * step_cost + _SHORTEST_SECONDS, _SPEED_POWER + _POWER)
        if job.submitted_at is None or job.steps_left is None or not job.speeds.measured:
            return scale
        fastest = rungs[-1][1]
        alone = (job.steps_done + job.steps_left) * fastest + 2 * job.start_seconds
        slowdown = (max(self._now - job.submitted_at, 0) + job.steps_left * fastest) / alone
        return scale * min(1 + (slowdown / _FAIR_SLOWDOWN) ** 3, _MOST_AGEING)

    @cached_property
    def _present_seconds(self) -> float:
        return self.step_seconds(self.present) if self.present else math.inf

    @cached_property
    def _steps(self) -> float:
        """How many are left, in the unit of `step_seconds`."""
        job = self.job
        if not job.speeds.measured:
            return job.device_seconds / max(job.gpus, 1) + _GUESS_SECONDS
        if job.steps_left is not None:
            return job.steps_left
        alone = self.step_seconds(Shape(next(iter(job.speeds.measured)).device_type, 1, 1))
        return job.steps_done + _GUESS_SECONDS / alone
