"""Events that wake the services' loops: over NATS JetStream, or handed over inside one process."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from elastrain.base import tracing
from elastrain.base.errors import UnavailableError
from elastrain.base.rpc import tls
from elastrain.v1.event_pb2 import Event

if TYPE_CHECKING:
    from nats.js import JetStreamContext

log = logging.getLogger(__name__)

STREAM = "ELASTRAIN"
SUBJECT_PREFIX = "elastrain.events."
_RETENTION_SECONDS = 24 * 3600  # history is the job manager's table; the stream only has to wake loops


class Delivery(NamedTuple):
    event: Event
    traceparent: str


class Bus(Protocol):
    @property
    def is_connected(self) -> bool:
        """To NATS, at this moment."""

    async def publish(self, event: Event, message_id: str) -> None:
        """Raises UnavailableError if the event may not have arrived."""

    async def listen(self, consumer: str, deliver: Callable[[Delivery], None]) -> None:
        """Deliver events until cancelled."""


def type_name(event: Event) -> str:
    return Event.Type.Name(event.type).removeprefix("TYPE_").lower()


class LocalBus:
    is_connected = False

    def __init__(self) -> None:
        self._listeners: dict[str, Callable[[Delivery], None]] = {}

    async def publish(self, event: Event, message_id: str) -> None:
        for deliver in self._listeners.values():
            deliver(Delivery(event, tracing.current_traceparent()))

    async def listen(self, consumer: str, deliver: Callable[[Delivery], None]) -> None:
        self._listeners[consumer] = deliver
        await asyncio.Future()


class NatsBus:
    """Connects in the background and for as long as it takes, so services start and run without NATS."""

    def __init__(self, url: str) -> None:
        from nats.aio.client import Client

        self._url = url
        self._client = Client()
        self._has_stream = False
        self._last_error = ""
        self._security: dict[str, Any] = {}
        if url.startswith("tls://") and (authority := tls.own_authority()):
            context = ssl.create_default_context(cadata=authority.decode())
            self._security = {"tls": context, "tls_hostname": tls.SERVER_NAME}

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected

    async def stay_connected(self) -> None:
        """The client reconnects by itself, but closes for good after an error such as a refused token."""
        from nats.aio.client import Client
        from nats.errors import Error

        while True:
            if not (self._client.is_connected or self._client.is_reconnecting):
                self._client, self._has_stream = Client(), False
                try:
                    await self._client.connect(
                        self._url,
                        max_reconnect_attempts=-1,
                        reconnect_time_wait=1,
                        error_cb=self._report,
                        **self._security,
                    )
                except (Error, OSError) as error:
                    await self._report(error)
            await asyncio.sleep(1)

    async def close(self) -> None:
        if self._client.is_connected or self._client.is_reconnecting:
            await self._client.close()

    async def publish(self, event: Event, message_id: str) -> None:
        # A publish that timed out can still arrive; the id makes its repeat harmless.
        headers = {"Nats-Msg-Id": message_id}
        if traceparent := tracing.current_traceparent():
            headers["traceparent"] = traceparent
        async with self._stream() as stream:
            await stream.publish(
                SUBJECT_PREFIX + type_name(event), event.SerializeToString(), headers=headers
            )

    async def listen(self, consumer: str, deliver: Callable[[Delivery], None]) -> None:
        while True:
            with contextlib.suppress(UnavailableError):
                await self._consume(consumer, deliver)
            await asyncio.sleep(0.2)

    async def _consume(self, consumer: str, deliver: Callable[[Delivery], None]) -> None:
        async with self._stream() as stream:
            # Durable pull consumers resume at once after a restart, where ordered ones stall.
            subscription = await stream.pull_subscribe(SUBJECT_PREFIX + "*", consumer, STREAM)
            try:
                while True:
                    try:
                        messages = await subscription.fetch(1, timeout=2)
                    except TimeoutError:
                        await subscription.consumer_info()  # raises if the server came back without it
                        continue
                    for message in messages:
                        traceparent = (message.headers or {}).get("traceparent", "")
                        deliver(Delivery(Event.FromString(message.data), traceparent))
                        await message.ack()
            finally:
                await subscription.unsubscribe()

    @contextlib.asynccontextmanager
    async def _stream(self) -> AsyncIterator["JetStreamContext"]:
        from nats.errors import Error
        from nats.js.errors import NotFoundError

        if not self._client.is_connected:
            raise UnavailableError("NATS is not connected.")
        stream = self._client.jetstream(timeout=2)
        try:
            if not self._has_stream:
                try:
                    await stream.stream_info(STREAM)  # an admin's own limits on it stand
                except NotFoundError:
                    await stream.add_stream(
                        name=STREAM, subjects=[SUBJECT_PREFIX + "*"], max_age=_RETENTION_SECONDS
                    )
                self._has_stream = True
            yield stream
        except (Error, OSError) as error:
            self._has_stream = False
            await self._report(error)
            raise UnavailableError("NATS does not answer.") from error

    async def _report(self, error: Exception) -> None:
        if repr(error) != self._last_error:
            self._last_error = repr(error)
            log.warning("NATS: %s. Timers stand in for events until it is back.", error or repr(error))


@contextlib.asynccontextmanager
async def open_bus(nats_url: str) -> AsyncIterator[Bus]:
    if not nats_url:
        yield LocalBus()
        return
    bus = NatsBus(nats_url)
    try:
        async with in_background(bus.stay_connected()):
            yield bus
    finally:
        await bus.close()


@contextlib.asynccontextmanager
async def in_background(*loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `loops` for as long as the block does. If one raises, so does the block."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
            try:
                yield
            finally:
                # Again and again, since a library's `wait_for` can swallow a cancellation.
                while running := [task for task in tasks if task.cancel()]:
                    await asyncio.wait(running, timeout=0.5)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def run_on_events(
    bus: Bus,
    service: str,
    types: Collection["Event.Type.ValueType"],
    interval_seconds: float,
    action: Callable[[], None],
) -> None:
    """Run `action` in a thread: now, after each burst of these events, and on a timer in case one is lost."""
    woken = asyncio.Event()
    causes: list[Delivery] = []

    def deliver(delivery: Delivery) -> None:
        if delivery.event.type in types:
            causes.append(delivery)
            woken.set()

    async with in_background(bus.listen(service, deliver)):
        while True:
            woken.clear()
            cause = next((each for each in causes if each.traceparent), Delivery(Event(), ""))
            causes.clear()
            wait = interval_seconds
            try:
                with tracing.continued_span(service, f"handle {type_name(cause.event)}", cause.traceparent):
                    await asyncio.to_thread(action)
            except UnavailableError as error:
                log.warning("%s: %s", service, error)
                wait = min(wait, 1.0)
            except Exception:
                log.exception("%s: this round failed", service)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):  # Python 3.11's wait_for can swallow a cancellation
                    await woken.wait()
