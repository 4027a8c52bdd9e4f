"""Serves each notebook to its owner and to admins, on a port that is not the dashboard's.

A notebook's pages are the job's code. On another origin they reach neither the dashboard's token nor its
calls. A link holds a ticket, which becomes a cookie that opens this one notebook and never reaches the job.
"""

import asyncio
import hmac
import logging
import re
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from elastrain.base import errors
from elastrain.base.rpc.wire import split_address
from elastrain_job_manager.auth.access import Access
from elastrain_job_manager.domain import idle_pause, reachable, views
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.notebooks import headers
from elastrain_job_manager.notebooks.connector import NotebookConnector
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.switchboard import Switchboard
from elastrain_kit.bus import in_background
from elastrain_kit.notebook_path import notebook_path

log = logging.getLogger(__name__)

MAX_SOCKET_MESSAGE_BYTES = 64 * 1024**2

_COOKIE = "elastrain-notebook"
_NOTICE_SCRIPT = Path(__file__).with_name("notice.js")
_MAX_PAGE_BYTES = 1024**2
_PING_SECONDS = 30.0
_WAY_IN = "Open the notebook from the dashboard, or get a new link with `elastrain attach`."
_STATUS_OF_ERROR = {
    errors.AuthenticationError: 403,
    errors.PermissionDeniedError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 503,
    errors.UnavailableError: 503,
}
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


@asynccontextmanager
async def serving_notebooks(
    listen: str, database: Database, access: Access, switchboard: Switchboard, tls: ssl.SSLContext | None
) -> AsyncIterator[int]:
    """Yields the bound port."""
    async with aiohttp.ClientSession(
        connector=NotebookConnector(switchboard),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=30),
        auto_decompress=False,
        skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
        middlewares=[_only_where_asked],
    ) as session:
        proxy = _Proxy(database, access, session)
        application = web.Application(middlewares=[_checked])
        application.router.add_get("/enter/{ticket}", proxy.enter)
        application.router.add_route("*", "/{job:[0-9]{1,18}}/{secret}/{rest:(?s:.*)}", proxy.visit)
        application.on_response_prepare.append(_add_headers)
        runner = web.AppRunner(
            application,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=0.2,
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, *split_address(listen), ssl_context=tls).start()
            except OSError:
                raise errors.ElastrainError(
                    f"Notebooks cannot be served on {listen}: the port is taken, or the address is not this "
                    "machine's. Choose another with --notebook-port."
                ) from None
            yield runner.addresses[0][1]
        finally:
            await runner.cleanup()


class _Proxy:
    def __init__(self, database: Database, access: Access, session: aiohttp.ClientSession) -> None:
        self._database, self._access, self._session = database, access, session

    async def enter(self, request: web.Request) -> web.Response:
        try:
            visitor = await self._access.guard("Notebook", request.match_info["ticket"])
        except errors.AuthenticationError:
            raise errors.AuthenticationError(f"This link has ended. {_WAY_IN}") from None
        user = await self._database.read(lambda tx: tx.user(visitor.name))
        assert user is not None
        path = self._path_of(visitor.job_id)
        response = web.Response(status=303, headers={"Location": f"{path}lab", "Cache-Control": "no-store"})
        ticket = quote(self._access.notebook_ticket(user, visitor.job_id), "")
        response.set_cookie(_COOKIE, ticket, path=path, httponly=True, samesite="Lax", secure=request.secure)
        return response

    async def visit(self, request: web.Request) -> web.StreamResponse:
        job_id, ticket = int(request.match_info["job"]), _ticket_in(request)
        path = self._path_of(job_id)
        is_let_in = hmac.compare_digest(request.raw_path.encode(errors="replace")[: len(path)], path.encode())
        try:
            is_let_in &= (await self._access.guard("Notebook", ticket)).job_id == job_id
        except errors.AuthenticationError:
            is_let_in = False
        if not is_let_in:
            raise errors.AuthenticationError(f"This browser has not been let in, or no longer is. {_WAY_IN}")
        job = await self._database.read(lambda tx: tx.job(job_id))
        match request.match_info["rest"]:
            case "elastrain/notice.js":
                return web.Response(body=_NOTICE_SCRIPT.read_bytes(), content_type="text/javascript")
            case "elastrain/notice":
                return _notice_about(job)
        url = URL(NotebookConnector.origin_of(reachable.worker_at(job, 0)) + request.raw_path, encoded=True)
        async with self._access.while_valid(ticket):
            if request.headers.get("Upgrade", "").lower() == "websocket":
                return await self._pass_on_socket(request, url)
            return await self._pass_on(request, url, path)

    def _path_of(self, job_id: int) -> str:
        return notebook_path(job_id, self._access.group_secret(job_id))

    async def _pass_on(self, request: web.Request, url: URL, path: str) -> web.StreamResponse:
        async with self._session.request(
            request.method,
            url,
            headers=headers.for_the_job(request.headers.items()),
            data=request.content if request.body_exists else None,
            allow_redirects=False,
        ) as reply:
            passed = headers.for_the_browser(reply.headers.items())
            if request.method == "GET" and _is_the_lab(request.match_info["rest"], reply):
                script = f'<script src="{path}elastrain/notice.js"></script></body>'.encode()
                page = (await reply.read()).replace(b"</body>", script)
                passed = [(name, value) for name, value in passed if name.lower() != "content-length"]
                return web.Response(body=page, headers=passed)
            response = web.StreamResponse(status=reply.status, headers=passed)
            await response.prepare(request)
            try:
                async for data in reply.content.iter_any():
                    await response.write(data)
            except BaseException:
                if request.transport:
                    request.transport.abort()  # so that a part does not pass for the whole
                raise
            return response

    async def _pass_on_socket(self, request: web.Request, url: URL) -> web.StreamResponse:
        offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
        async with self._session.ws_connect(
            url,
            headers=headers.for_the_job(request.headers.items()),
            protocols=offered,
            max_msg_size=MAX_SOCKET_MESSAGE_BYTES,
        ) as notebook:
            browser = web.WebSocketResponse(
                protocols=[notebook.protocol] if notebook.protocol else [],
                max_msg_size=MAX_SOCKET_MESSAGE_BYTES,
                heartbeat=_PING_SECONDS,
                compress=False,
            )
            await browser.prepare(request)
            try:
                async with in_background(_pass_on_messages(notebook, browser)):
                    await _pass_on_messages(browser, notebook)
            except BaseException:
                if request.transport:
                    request.transport.abort()
                raise
            return browser


async def _pass_on_messages(source: _Socket, sink: _Socket) -> None:
    async for message in source:
        if message.type is aiohttp.WSMsgType.TEXT:
            await sink.send_str(message.data)
        elif message.type is aiohttp.WSMsgType.BINARY:
            await sink.send_bytes(message.data)
    # After a normal close, JupyterLab would not connect again.
    is_normal = source.close_code == aiohttp.WSCloseCode.OK
    with suppress(TimeoutError):
        async with asyncio.timeout(2):
            await sink.close(
                code=aiohttp.WSCloseCode.OK if is_normal else aiohttp.WSCloseCode.TRY_AGAIN_LATER
            )


async def _only_where_asked(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """`ws_connect` cannot be told to follow no redirect, and a job's could name another job's worker."""
    reply = await send(request)
    if request.headers.get("Upgrade") and reply.status != 101:
        reply.close()
        raise errors.NotFoundError(f"The notebook refused the socket, with status {reply.status}.")
    return reply


def _ticket_in(request: web.Request) -> str:
    """The first, which has the longest path. Another notebook's page can add one for the whole host."""
    found = re.search(rf"(?:^|; ){_COOKIE}=([\w%.~-]*)", request.headers.get("Cookie", ""), re.ASCII)
    return unquote(found[1]) if found else ""


def _is_the_lab(rest: str, reply: aiohttp.ClientResponse) -> bool:
    is_a_page = reply.status == 200 and reply.content_type == "text/html"
    is_small = 0 < (reply.content_length or 0) <= _MAX_PAGE_BYTES
    return rest.partition("/")[0] in ("lab", "doc") and is_a_page and is_small


def _notice_about(job: JobRecord) -> web.Response:
    warning = idle_pause.warning(job, time.time())
    notice = warning if job.state == State.RUNNING else views.owners_job(job).reason
    body = {"notice": notice and f"Job {job.id}: {notice}", "canKeep": bool(warning)}
    return web.json_response(body, headers={"Cache-Control": "no-store"})


@web.middleware
async def _checked(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        if headers.is_from_another_origin(request.method, request.headers):
            raise errors.PermissionDeniedError("A notebook takes no request from a page of another origin.")
        if "Service-Worker" in request.headers:  # it would outlast the job
            raise errors.PermissionDeniedError("A notebook cannot have a service worker.")
        return await handler(request)
    except web.HTTPException:
        raise
    except errors.ElastrainError as error:
        again = {"Refresh": "2"} if isinstance(error, errors.UnavailableError) else {}
        return web.Response(status=_STATUS_OF_ERROR.get(type(error), 502), text=str(error), headers=again)
    except (aiohttp.ClientError, ConnectionError, TimeoutError):
        return web.Response(status=503, text="The connection to the notebook was lost.")
    except Exception:
        log.exception("A request to a notebook failed")
        return web.Response(status=500, text="The job manager failed. Its log has the cause.")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(headers.ALWAYS)
