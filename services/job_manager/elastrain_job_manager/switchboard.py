"""Puts a caller through to a worker's node. Nodes listen on no port, so each is asked to call back.

Nothing here is stored. After a restart the nodes listen again, and the callers call again.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from elastrain.base.errors import ElastrainError, NotFoundError, UnavailableError
from elastrain.base.rpc import wire
from elastrain.v1.node_tunnel_service_pb2 import AnswerCallRequest, Call
from elastrain.v1.tunnel_service_pb2 import OpenTunnelRequest

_ANSWER_SECONDS = 10.0
_ERRORS = {code.name: error for code, error in wire.ERROR_OF_CODE.items()}
_ERRORS_OF_NODES = ("NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED", "UNAVAILABLE")


class Line:
    """One call that its node has answered. It holds one message each way, so the slower end sets the pace."""

    def __init__(self, node: str, answers: AsyncIterator[AnswerCallRequest]) -> None:
        self._node, self._answers = node, answers
        self._outgoing: asyncio.Queue[OpenTunnelRequest | None] = asyncio.Queue(1)

    async def send(self, request: OpenTunnelRequest) -> None:
        await self._outgoing.put(request)

    async def receive(self) -> AnswerCallRequest:
        """Raises the node's error, or UnavailableError if the node has gone."""
        if (answer := await anext(self._answers, None)) is None:
            raise UnavailableError(f"The connection to {self._node} was lost.")
        if answer.HasField("error"):
            is_known = answer.error.code in _ERRORS_OF_NODES
            raise (_ERRORS[answer.error.code] if is_known else ElastrainError)(answer.error.message)
        return answer

    async def finish(self) -> None:
        """Unlike `hang_up`, it lets all that was sent go first."""
        await self._outgoing.put(None)

    def hang_up(self) -> None:
        if self._outgoing.full():
            self._outgoing.get_nowait()
        self._outgoing.put_nowait(None)

    async def outgoing(self) -> AsyncGenerator[OpenTunnelRequest]:
        yield OpenTunnelRequest()  # the node starts nothing before this
        while (request := await self._outgoing.get()) is not None:
            yield request


class Switchboard:
    def __init__(self) -> None:
        self._waiting: defaultdict[str, dict[str, tuple[Call, asyncio.Future[Line]]]] = defaultdict(dict)
        """By node, and then by the call's id."""
        self._news: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    @asynccontextmanager
    async def calling(self, node: str, worker_id: int, call: Call) -> AsyncIterator[Line]:
        call.id, call.worker_id = secrets.token_hex(16), worker_id
        answered: asyncio.Future[Line] = asyncio.get_running_loop().create_future()
        self._waiting[node][call.id] = call, answered
        for news in self._news[node]:
            news.set()
        try:
            if not (await asyncio.wait([answered], timeout=_ANSWER_SECONDS))[0]:
                raise UnavailableError(f"Its node, {node}, does not answer.")
            yield answered.result()
        finally:
            self._waiting[node].pop(call.id, None)
            if answered.done():
                answered.result().hang_up()

    async def calls_for(self, node: str) -> AsyncGenerator[Call]:
        """Each listener is told of each call, since one whose connection has died may not know that yet."""
        news, told = asyncio.Event(), set[str]()
        self._news[node].add(news)
        try:
            while True:
                news.clear()
                waiting = dict(self._waiting[node])
                for call_id in waiting.keys() - told:
                    yield waiting[call_id][0]
                told = set(waiting)
                await news.wait()
        finally:
            self._news[node].discard(news)

    def answer(self, node: str, call_id: str, answers: AsyncIterator[AnswerCallRequest]) -> Line:
        """Only the first answer counts, so a command runs once."""
        if call_id not in self._waiting[node]:
            raise NotFoundError("Nobody waits for that answer.")
        line = Line(node, answers)
        self._waiting[node].pop(call_id)[1].set_result(line)
        return line
