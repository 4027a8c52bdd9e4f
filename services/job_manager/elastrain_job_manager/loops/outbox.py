"""Publishes events after they are committed, in order and at least once."""

import asyncio
import logging

from elastrain.base import tracing
from elastrain.base.errors import UnavailableError
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.topics import OUTBOX_TOPIC
from elastrain_kit.bus import Bus, type_name

log = logging.getLogger(__name__)


async def relay_events(database: Database, bus: Bus, cluster_id: str) -> None:
    while True:
        try:
            await _relay_some(database, bus, cluster_id)
        except UnavailableError:
            await asyncio.sleep(0.5)
        except Exception:
            log.exception("Publishing events failed")
            await asyncio.sleep(5)


async def _relay_some(database: Database, bus: Bus, cluster_id: str) -> None:
    waiting = await database.read_when(OUTBOX_TOPIC, lambda tx: tx.unpublished_events(200), bool, seconds=60)
    published: list[int] = []
    try:
        for event, traceparent in waiting:
            with tracing.continued_span("job-manager", f"publish {type_name(event)}", traceparent):
                await bus.publish(event, f"{cluster_id}-{event.id}")
            about = {"job": event.job_id, "traceparent": traceparent}
            log.info("%s%s", f"Job {event.job_id}: " if event.job_id else "", event.message, extra=about)
            published.append(event.id)
    finally:
        if published:
            await database.write(lambda tx: tx.mark_published(published))
