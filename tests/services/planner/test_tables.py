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


def test_the_expected_runtime_on_spot_matches_a_simulation():
    rng, boot, trials = np.random.default_rng(0), 300, 20_000
    total = 0.0
    for stretch in [1500, 1500, 600] * trials:
        needed = stretch
        while (life := rng.exponential(HOUR)) < needed:
            total, needed = total + life, boot + stretch
        total += needed
    risky = order(
        task("a", T4=1), vm_types=[replace(T4, spot=True)], boot_time=boot, spot_risk=SpotRisk(HOUR, 1500)
    )
    assert tabulate(risky).runtime[0, 0] == pytest.approx(total / trials, rel=0.01)
