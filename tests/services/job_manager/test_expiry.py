import asyncio
import time

import pytest

from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import JobRecord, State, UserRecord
from elastrain_job_manager.loops.expiry import Expiry
from elastrain_job_manager.settings import Settings
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.log_store import LogStore

DAY = 86400


@pytest.mark.parametrize(
    ("keep_seconds", "days_by_the_date", "days_counted", "is_kept"),
    [
        (Settings().keep_files_seconds, 3650, 3650, True),
        (90 * DAY, 365, 1, True),  # the clock is a year ahead
        (90 * DAY, 1, 91, True),
        (90 * DAY, 91, 91, False),
    ],
)
def test_files_expire_only_if_the_admin_asks_and_both_clocks_agree(
    tmp_path, keep_seconds, days_by_the_date, days_counted, is_kept
):
    logs = LogStore(tmp_path / "logs")
    logs.append(1, 1, 0, b"kept")

    def add_job(tx):
        tx.save_user(UserRecord("u", False, None, 1.0, None))
        ended_at = time.time() - days_by_the_date * DAY
        tx.add_job(JobRecord("u", JobSpec(), 0, state=State.SUCCEEDED, ended_at=ended_at))

    async def scenario():
        database = Database(tmp_path / "db")
        expiry = Expiry(database, BlobStore(tmp_path / "blobs"), logs)
        await database.write(add_job)
        for _ in range(2):  # the first round only finds that the job has ended
            await expiry.make_a_round(days_counted * DAY, keep_seconds)
        job = await database.read(lambda tx: tx.job(1))
        await database.close()
        return job

    job = asyncio.run(scenario())

    assert logs.read(1, [1], 0).data == (b"kept" if is_kept else b"")
    assert ("--keep-files" in job.files_removal) == job.files_expired == (not is_kept)
