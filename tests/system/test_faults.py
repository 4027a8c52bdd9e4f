"""Every kind of fault, once, with real processes. benchmarks/chaos.py draws the same ones at random."""

import pytest

from tests.support.faults import KINDS, Fault
from tests.support.ordeal import Ordeal
from tests.support.rig import Rig

pytestmark = pytest.mark.slow


@pytest.mark.timeout(900)
def test_jobs_run_once_and_lose_nothing_through_every_fault_and_one_trains_to_its_reference_hash(tmp_path):
    on_sqlite = [("fill the head's disk", "jump a clock"), ("kill a restore", "kill a backup")]
    half = len(KINDS) // 2

    with Rig(tmp_path, on_postgres=False, node_timeout="4s") as rig:
        ordeal = Ordeal(rig, workers=1)

        def suffer(pairs):
            for kinds in pairs:
                print(kinds)
                ordeal.suffer(*(Fault(kind, ordeal.training.chiefs_node) for kind in kinds))

        suffer(on_sqlite)
        ordeal.move_to_postgres()
        suffer(zip(KINDS[: half + 1], KINDS[half:], strict=True))
        disturbed, undisturbed = ordeal.finish()

    assert len(disturbed) == 64
    assert disturbed == undisturbed
