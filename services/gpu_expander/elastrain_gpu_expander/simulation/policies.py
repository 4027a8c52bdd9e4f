"""The policies that a trace can be replayed with, by name."""

from collections.abc import Sequence

from elastrain_gpu_expander.model.snapshot import Node
from elastrain_gpu_expander.policy import decide
from elastrain_gpu_expander.simulation.baselines import Optimus, Tiresias, fifo
from elastrain_gpu_expander.simulation.replay import Policy, replay
from elastrain_gpu_expander.simulation.rules import Rules
from elastrain_gpu_expander.simulation.run import Run
from elastrain_gpu_expander.simulation.trace import TraceJob

NAMES = ("elastrain", "fifo", "tiresias", "optimus")


def replay_with(name: str, jobs: Sequence[TraceJob], nodes: Sequence[Node], rules: Rules) -> list[Run]:
    policies: dict[str, Policy] = {
        "elastrain": decide,
        "fifo": fifo,
        "tiresias": Tiresias(),
        "optimus": Optimus({job.name: job.profile.total_steps for job in jobs}),
    }
    return replay(jobs, nodes, policies[name], rules, rigid=name in ("fifo", "tiresias"))
