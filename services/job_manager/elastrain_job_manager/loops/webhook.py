"""Tells an admin's URL of changes, at least once."""

import asyncio
import hmac
import html
import itertools
import json
import logging
import os
import re
import time
from pathlib import Path

import aiohttp

from elastrain.base import backoff
from elastrain.base.errors import UnavailableError
from elastrain.base.home import write_private
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.topics import OUTBOX_TOPIC
from elastrain_kit.bus import type_name

log = logging.getLogger(__name__)

_TOO_SMALL = {Event.TYPE_WORKER_ASSIGNED, Event.TYPE_WORKER_STOPPING, Event.TYPE_WORKER_ENDED}
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 60.0
_GIVE_UP_SECONDS = 24 * 3600.0
_TRIES_IN_TURN = 4
_DOWN = (408, 429, 502, 503, 504)
_CHAT_SERVICE = re.compile(r"^https://chat\.googleapis\.com/|/hooks/[a-z0-9]{26}$")  # or Mattermost

Message = dict[str, object]


def payload(event: Event, job: JobRecord | None) -> Message:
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


async def mark_start(database: Database, cursor: Path) -> None:
    if not cursor.exists():
        newest = await database.read(lambda tx: tx.page_of_events(0, 1, None, newest=True))
        write_private(cursor, str(newest[0].id if newest else 0))


async def call_webhook(database: Database, url: str, cursor: Path) -> None:
    """`cursor` keeps the event up to which all are dealt with."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10), trust_env=True) as session:
        sender = _Sender(database, _Receiver(session, url), cursor)
        while True:
            try:
                await sender.send_some()
            except (UnavailableError, OSError) as error:
                log.warning("The webhook has to wait: %s", error)
                await asyncio.sleep(5)


class _Receiver:
    """No message names the URL, which often is a secret."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def deliver(self, message: Message, tries: int) -> bool:
        """False if the receiver fails on it, so that it is worth another try later."""
        text_alone = {"text": message["text"]}
        if _CHAT_SERVICE.search(self._url):
            message = text_alone
        status = await self._post(message)
        for delay in itertools.islice(backoff.delays(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS), tries - 1):
            if status >= 500:
                await asyncio.sleep(delay)
                status = await self._post(message)
        if (status in (400, 422) or (status >= 500 and tries > 1)) and message != text_alone:
            status = await self._post(text_alone)  # a chat service refuses the fields that it does not know
        if status >= 300:
            log.warning("The webhook refused an event with status %s.", status)
        return status < 500

    async def _post(self, message: Message) -> int:
        """Waits for as long as the receiver is down, since no other event would fare better."""
        body, delays = json.dumps(message).encode(), backoff.delays(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        headers = {"Content-Type": "application/json"}
        if secret := os.getenv("ELASTRAIN_WEBHOOK_SECRET"):
            headers["X-Elastrain-Signature"] = f"sha256={hmac.digest(secret.encode(), body, 'sha256').hex()}"
        while True:
            try:
                async with self._session.post(
                    self._url, data=body, headers=headers, allow_redirects=False
                ) as reply:
                    if reply.status not in _DOWN:
                        return reply.status
                    failure = f"status {reply.status}"
            except (aiohttp.ClientError, TimeoutError) as error:
                failure = type(error).__name__
            log.warning(
                "The webhook failed (%s), and is tried again in %.1f s.", failure, delay := next(delays)
            )
            await asyncio.sleep(delay)


class _Sender:
    """An event on which the receiver fails is put off, and those after it go first."""

    def __init__(self, database: Database, receiver: _Receiver, cursor: Path) -> None:
        self._database, self._receiver, self._cursor = database, receiver, cursor
        self._seen = int(cursor.read_text())
        self._put_off: dict[int, tuple[Message, float]] = {}
        self._retried_at = time.monotonic()

    async def send_some(self) -> None:
        events = await self._database.read_when(
            OUTBOX_TOPIC, lambda tx: tx.page_of_events(self._seen, 100, None), bool, MAX_RETRY_SECONDS
        )
        job_ids = {int(event.job_id) for event in events if event.job_id}
        jobs = {str(job.id): job for job in await self._database.read(lambda tx: tx.jobs_by_id(job_ids))}
        for event in events:
            message = payload(event, jobs.get(event.job_id))
            if event.type not in _TOO_SMALL and not await self._receiver.deliver(message, _TRIES_IN_TURN):
                self._put_off[event.id] = message, time.monotonic() + _GIVE_UP_SECONDS
            self._seen = event.id
            if event.type not in _TOO_SMALL or event is events[-1]:
                await self._save_cursor()
        if self._put_off and time.monotonic() - self._retried_at >= MAX_RETRY_SECONDS:
            await self._retry()

    async def _retry(self) -> None:
        for event_id, (message, last_chance) in list(self._put_off.items()):
            if await self._receiver.deliver(message, 1) or time.monotonic() > last_chance:
                del self._put_off[event_id]
        self._retried_at = time.monotonic()
        await self._save_cursor()

    async def _save_cursor(self) -> None:
        done = min(self._put_off, default=self._seen + 1) - 1
        await asyncio.to_thread(write_private, self._cursor, str(done))
