"""How long a task takes on a VM that the cloud may take back.

Interruptions come at random. Each costs a boot, and the work since the last checkpoint.
"""

import math

from elastrain_planner.model import MAX_SECONDS, SpotRisk

CONFIDENCE = 0.95
# Losses are skewed. This many standard deviations cover that share even where most runs lose nothing.
_DEVIATIONS = 2.6


def spot_runtime(seconds: int, risk: SpotRisk, boot_time: int) -> int:
    """Enough in at least `CONFIDENCE` of all runs. 0 if the task would practically never end."""
    try:
        runtime = _mean_runtime(seconds, risk, boot_time) + _DEVIATIONS * _deviation(seconds, risk, boot_time)
    except OverflowError:
        return 0
    return math.ceil(runtime) if runtime <= MAX_SECONDS else 0


def _mean_runtime(seconds: int, risk: SpotRisk, boot_time: int) -> float:
    mean = risk.interruption_interval
    stretches, rest = divmod(seconds, risk.checkpoint_interval)
    failures = math.expm1(rest / mean)
    if stretches:
        failures += stretches * math.expm1(risk.checkpoint_interval / mean)
    return failures * mean * math.exp(boot_time / mean)


def _deviation(seconds: int, risk: SpotRisk, boot_time: int) -> float:
    """Of the time lost, and on the high side: it varies with the number of losses and with their sizes."""
    interval, stretch = risk.interruption_interval, min(seconds, risk.checkpoint_interval)
    failures = math.expm1((boot_time + stretch) / interval)  # for each stretch between two checkpoints
    count = seconds / stretch * failures
    loss, loss_variance = boot_time + min(stretch / 2, interval), min(stretch**2 / 12, interval**2)
    return math.sqrt(count * (loss_variance + (1 + failures) * loss**2))
