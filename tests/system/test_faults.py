"""Every kind of fault, once, with real processes. benchmarks/chaos.py draws the same ones at random."""

import pytest

from tests.support.ordeal import FAULTS, Ordeal
from tests.support.rig import Rig

pytestmark = pytest.mark.slow


@pytest.mark.timeout(900)
def test_a_job_trains_through_every_fault_to_its_reference_hash(tmp_path):
    on_sqlite = ["fill the head's disk", "restore a backup"]  # which goes into PostgreSQL

    with Rig(tmp_path, on_postgres=False, node_timeout="6s") as rig:
        ordeal = Ordeal(rig, workers=1)
        for fault in [*on_sqlite, *FAULTS]:
            print(fault)
            ordeal.suffer(fault, ordeal.chiefs_node)
        disturbed, undisturbed = ordeal.finish()

    assert len(disturbed) == 64
    assert disturbed == undisturbed
