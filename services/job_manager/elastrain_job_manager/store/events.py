"""Events, which wait here until the bus has them."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain.records import (
    JobRecord,
)
from elastrain_job_manager.store.queries import Queries
from elastrain_job_manager.store.schema import (
    events,
    jobs,
)
from elastrain_job_manager.store.topics import OUTBOX_TOPIC

_ADD_EVENT = events.insert()  # built once, since every submit runs it


class Unpublished(NamedTuple):
    event: Event
    traceparent: str


class EventQueries(Queries):
    def add_event(
        self,
        event_type: "Event.Type.ValueType",
        message: str,
        job: JobRecord | None = None,
        owners_detail: str = "",
    ) -> None:
        self.run(
            _ADD_EVENT,
            {
                "type": event_type,
                "job_id": job.id if job else None,
                "message": message,
                "owners_detail": owners_detail,
                "traceparent": job.traceparent if job else self.traceparent,
                "created_at": self.now,
                "published": False,
            },
        )
        self.topics.add(OUTBOX_TOPIC)

    def page_of_events(
        self,
        after_id: int,
        size: int,
        job_id: int | None,
        newest: bool = False,
        sees_details_of: Callable[[str], bool] = lambda owner: False,
    ) -> list[Event]:
        """Oldest first."""
        query = sa.select(events, jobs.c.user).outerjoin(jobs).where(events.c.id > after_id).limit(size)
        query = query.order_by(events.c.id.desc() if newest else events.c.id)
        rows = self.run(query if job_id is None else query.where(events.c.job_id == job_id))
        found = [_event(row, row.owners_detail if sees_details_of(row.user) else "") for row in rows]
        return sorted(found, key=lambda event: event.id)

    def unpublished_events(self, limit: int) -> list[Unpublished]:
        query = events.select().filter_by(published=False).order_by("id").limit(limit)
        return [Unpublished(_event(row), row.traceparent) for row in self.run(query)]

    def count_unpublished_events(self) -> int:
        return self.run(
            sa.select(sa.func.count()).select_from(events).filter_by(published=False)
        ).scalar_one()

    def mark_published(self, event_ids: Collection[int]) -> None:
        self.run(events.update().where(events.c.id.in_(event_ids)), {"published": True})


def _event(row: Any, detail: str = "") -> Event:
    message = f"{row.message} {detail}" if detail else row.message
    event = Event(id=row.id, type=row.type, job_id=str(row.job_id or ""), message=message)
    event.create_time.FromMilliseconds(round(row.created_at * 1000))
    return event
