"""Lets aiohttp's client speak to a notebook, over a line to its node."""

import asyncio
import contextlib
import socket
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from elastrain.base.errors import ElastrainError
from elastrain.v1.node_tunnel_service_pb2 import Call
from elastrain.v1.tunnel_service_pb2 import OpenTunnelRequest
from elastrain_job_manager.domain.records import WorkerRecord
from elastrain_job_manager.switchboard import Line, Switchboard
from elastrain_kit.bus import in_background

MAX_CONNECTIONS_TO_A_NOTEBOOK = 128

_CHUNK_BYTES = 256 * 1024


class NotebookConnector(aiohttp.BaseConnector):
    def __init__(self, switchboard: Switchboard) -> None:
        super().__init__(limit=0, limit_per_host=MAX_CONNECTIONS_TO_A_NOTEBOOK)
        self._switchboard = switchboard
        self._carrying: set[asyncio.Task[None]] = set()

    @staticmethod
    def origin_of(worker: WorkerRecord) -> str:
        """A made-up one, since connections are pooled by host. It is never looked up."""
        return f"http://{worker.id}.{worker.node.encode().hex()}.invalid"

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: Any, timeout: Any
    ) -> ResponseHandler:
        worker_id, node, _ = str(req.url.raw_host).split(".")
        loop = asyncio.get_running_loop()
        opened: asyncio.Future[socket.socket] = loop.create_future()
        task = asyncio.create_task(self._carry(bytes.fromhex(node).decode(), int(worker_id), opened))
        self._carrying.add(task)
        task.add_done_callback(self._carrying.discard)
        try:
            _, protocol = await loop.create_connection(lambda: ResponseHandler(loop), sock=await opened)
        except BaseException:
            task.cancel()
            raise
        return protocol

    async def _carry(self, node: str, worker_id: int, opened: asyncio.Future[socket.socket]) -> None:
        try:
            async with self._switchboard.calling(node, worker_id, Call(notebook=True)) as line:
                await line.receive()
                ours, theirs = socket.socketpair()
                with ours, contextlib.suppress(OSError):
                    ours.setblocking(False)
                    opened.set_result(theirs)
                    async with in_background(_pass_on_replies(line, ours)):
                        while data := await asyncio.get_running_loop().sock_recv(ours, _CHUNK_BYTES):
                            await line.send(OpenTunnelRequest(data=data))
        except ElastrainError as error:
            if not opened.done():
                opened.set_exception(error)


async def _pass_on_replies(line: Line, ours: socket.socket) -> None:
    while not (reply := (await line.receive()).tunnel).end_of_output:
        await asyncio.get_running_loop().sock_sendall(ours, reply.data)
    ours.shutdown(socket.SHUT_WR)
