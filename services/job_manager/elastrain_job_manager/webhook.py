"""Tells an admin's URL of changes, in order and at least once."""

import asyncio
import hmac
import html
import json
import logging
import os
from pathlib import Path

import aiohttp

from elastrain.bus import type_name
from elastrain.errors import UnavailableError
from elastrain.home import write_private
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.records import JobRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import OUTBOX_TOPIC

log = logging.getLogger(__name__)

_TOO_SMALL = {Event.TYPE_WORKER_ASSIGNED, Event.TYPE_WORKER_STOPPING, Event.TYPE_WORKER_ENDED}
_MAX_RETRY_SECONDS = 60.0
_WORTH_A_RETRY = (408, 429)


def payload(event: Event, job: JobRecord | None) -> dict[str, object]:
    about = f"Job {job.id} ({job.display_name}, of {job.user}): " if job else ""
    return {
        "id": event.id,
        "type": type_name(event),
        "time": event.create_time.ToJsonString(),
        "message": event.message,
        "job": job and {"id": str(job.id), "name": job.display_name, "user": job.user},
        # What chat services show. Escaped, so that a job's name can neither link nor notify.
        "text": html.escape(about + event.message, quote=False).replace("@", "@\N{ZERO WIDTH SPACE}"),
    }


async def call_webhook(database: Database, url: str, cursor: Path) -> None:
    """`cursor` keeps the last event that was sent. Without it, only new events are."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10), trust_env=True) as session:
        while True:
            try:
                await _send_some(database, session, url, cursor)
            except (UnavailableError, OSError) as error:
                log.warning("The webhook has to wait: %s", error)
                await asyncio.sleep(5)


async def mark_start(database: Database, cursor: Path) -> None:
    if not cursor.exists():
        newest = await database.read(lambda tx: tx.page_of_events(0, 1, None, newest=True))
        write_private(cursor, str(newest[0].id if newest else 0))


async def _send_some(database: Database, session: aiohttp.ClientSession, url: str, cursor: Path) -> None:
    sent = int(cursor.read_text())
    events = await database.read_when(OUTBOX_TOPIC, lambda tx: tx.page_of_events(sent, 100, None), bool, 60)
    job_ids = {int(event.job_id) for event in events if event.job_id}
    jobs = {str(job.id): job for job in await database.read(lambda tx: tx.jobs_by_id(job_ids))}
    for event in events:
        if event.type not in _TOO_SMALL:
            await _post(session, url, json.dumps(payload(event, jobs.get(event.job_id))).encode())
        if event.type not in _TOO_SMALL or event is events[-1]:
            await asyncio.to_thread(write_private, cursor, str(event.id))


async def _post(session: aiohttp.ClientSession, url: str, body: bytes) -> None:
    """No message names the URL, which often is a secret."""
    headers, delay = {"Content-Type": "application/json"}, 0.5
    if secret := os.getenv("ELASTRAIN_WEBHOOK_SECRET"):
        headers["X-Elastrain-Signature"] = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
    while True:
        try:
            async with session.post(url, data=body, headers=headers, allow_redirects=False) as reply:
                if reply.status < 500 and reply.status not in _WORTH_A_RETRY:
                    if reply.status >= 300:
                        log.warning("The webhook refused an event with status %s.", reply.status)
                    return
                failure = f"status {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = type(error).__name__
        log.warning("The webhook failed (%s), and is tried again in %g s.", failure, delay)
        await asyncio.sleep(delay)
        delay = min(delay * 2, _MAX_RETRY_SECONDS)
