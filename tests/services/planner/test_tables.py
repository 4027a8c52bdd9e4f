from dataclasses import replace

import numpy as np
import pytest

from elastrain.base.errors import InvalidInputError
from elastrain_planner.model import Quota, SpotRisk
from elastrain_planner.tables import tabulate
from tests.services.planner.builders import HOUR, T4, V100, order, task

DEARER = replace(T4, region="west", usd_per_hour=2)


def test_a_dearer_twin_is_kept_only_where_a_quota_may_call_for_it():
    twins = order(task("a", T4=1), vm_types=[DEARER, T4, V100])
    assert tabulate(twins).vm_types == [T4]
    assert tabulate(replace(twins, quotas=(Quota(1, region="east"),))).vm_types == [T4, DEARER]


def test_a_task_that_quotas_shut_out_is_named():
    with pytest.raises(InvalidInputError, match='Every VM that task "a" can use is beyond a quota'):
        tabulate(order(task("a", T4=1), quotas=(Quota(0, gpu_type="T4"),)))


@pytest.mark.parametrize(
    ("risk", "hours"),
    [
        (SpotRisk(), 1),
        (SpotRisk(), 2),
        (SpotRisk(), 10),
        (SpotRisk(12 * HOUR, 9 * HOUR), 2),
        (SpotRisk(HOUR, 2 * HOUR), 2),
        (SpotRisk(HOUR, 1500), 1),
        (SpotRisk(1200, 600), 30),
    ],
)
def test_the_runtime_on_spot_is_enough_in_95_of_100_simulated_runs(risk, hours):
    rng, boot, trials = np.random.default_rng(0), 300, 4000
    whole, rest = divmod(hours * HOUR, risk.checkpoint_interval)
    totals = np.zeros(trials)
    for stretch in [risk.checkpoint_interval] * whole + [rest]:
        running, needed = np.arange(trials), stretch
        while len(running):
            life = rng.exponential(risk.interruption_interval, len(running))
            totals[running] += np.minimum(life, needed)
            running, needed = running[life < needed], boot + stretch
    risky = order(task("a", T4=hours), vm_types=[replace(T4, spot=True)], boot_time=boot, spot_risk=risk)
    assert np.quantile(totals, 0.95) <= tabulate(risky).runtime[0, 0] <= 1.7 * np.quantile(totals, 0.95)
