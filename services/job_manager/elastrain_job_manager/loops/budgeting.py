"""Keeps up how much of their budgets users have spent, and warns them."""

import asyncio
import logging
import time
from dataclasses import replace

from elastrain.base.errors import ElastrainError
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain import budgets
from elastrain_job_manager.domain.records import UserRecord
from elastrain_job_manager.store import history
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.schema import users
from elastrain_job_manager.store.transaction import Transaction

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
_RESTS_FOR_A_ROUND = 20  # a month of short jobs takes a while to add up


async def keep_budgets(database: Database) -> None:
    while True:
        began = time.monotonic()
        try:
            if changed := await database.read(_recounted):
                await database.write(lambda tx: _store(tx, changed))
        except Exception as error:
            log.error("Budgets were not counted: %s", error, exc_info=not isinstance(error, ElastrainError))
        await asyncio.sleep(min(max(_RESTS_FOR_A_ROUND * (time.monotonic() - began), _ROUND_SECONDS), 60))


def counted(tx: Transaction, user: UserRecord) -> UserRecord:
    if user.budget_hours is None:
        return replace(user, used_hours=0.0, budget_renews_at=0.0)
    start, end = budgets.period_around(tx.now, user.budget_period)
    stays = history.stays(tx, start, tx.now, user=user.name)
    seconds = sum(max(stay.end - stay.start, 0) * len(stay.device_ids) * stay.share for stay in stays)
    return replace(user, used_hours=seconds / 3600, budget_renews_at=end)


def _recounted(tx: Transaction) -> list[UserRecord]:
    return [new for user in tx.users() if (new := counted(tx, user)) != user]


def _store(tx: Transaction, recounted: list[UserRecord]) -> None:
    for new in recounted:
        old = tx.user(new.name)
        if old is None or (old.budget_hours, old.budget_period) != (new.budget_hours, new.budget_period):
            continue  # an admin has just changed it, which counts anew
        values = {"used_hours": new.used_hours, "budget_renews_at": new.budget_renews_at}
        tx.run(users.update().filter_by(name=new.name), values)
        if (warning := budgets.warning(new)) != budgets.warning(old):
            tx.add_event(Event.TYPE_USER_CHANGED, warning or f"The budget of {new.name} is renewed.")
