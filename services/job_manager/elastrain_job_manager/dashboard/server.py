"""The dashboard's HTTP server: the page's files, and what every request must pass."""

import hashlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from types import ModuleType

from aiohttp import web
from aiohttp.typedefs import Handler

from elastrain.base.errors import ElastrainError, PermissionDeniedError
from elastrain.base.rpc.wire import split_address
from elastrain_job_manager.dashboard import gateway, routes
from elastrain_kit.rpc_server import Guard, WhileValid

_HEADERS = {
    # Trusted Types make every way of turning text into HTML throw.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",  # a job's page that opens this one gets no hold of it
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, the page's own form would have the origin "null"
    "X-Content-Type-Options": "nosniff",
}
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@asynccontextmanager
async def serving_dashboard(
    listen: str,
    apis: Mapping[ModuleType, object],
    guard: Guard,
    tls: ssl.SSLContext | None,
    metrics: Callable[[str], Awaitable[bytes]],
    while_valid: WhileValid,
) -> AsyncIterator[int]:
    """Yields the bound port. `metrics` takes a bearer token, and returns Prometheus's text for /metrics."""
    host, port = split_address(listen)
    runner = web.AppRunner(
        _application(gateway.Gateway(apis, guard, while_valid), metrics),
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,  # else a followed log would outlive its reader
        keepalive_timeout=75,
        shutdown_timeout=0.2,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError:
            raise ElastrainError(
                f"The dashboard cannot listen on {listen}: the port is taken, or the address is not this "
                "machine's. Choose another port."
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _application(calls: gateway.Gateway, metrics: Callable[[str], Awaitable[bytes]]) -> web.Application:
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def scrape(request: web.Request) -> web.Response:
        text = await metrics(gateway.bearer_token(request))
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    handlers: dict[str, Handler] = {
        **{path: _page_file(file) for path, file in routes.PAGE_FILES.items()},
        **dict.fromkeys(routes.CALLS, calls.call),
        routes.HEALTH.path: health,
        routes.METRICS.path: scrape,
        routes.DOWNLOAD.path: calls.download,
    }
    application = web.Application(middlewares=[_checked], client_max_size=gateway.MAX_BODY_BYTES)
    application.add_routes(web.route(each.method, each.path, handlers[each.path]) for each in routes.ROUTES)
    application.on_response_prepare.append(_add_headers)
    return application


def _page_file(file: Path) -> Handler:
    content = file.read_bytes()
    headers = {
        "Content-Type": f"{_CONTENT_TYPES[file.suffix]}; charset=utf-8",
        "Cache-Control": "no-cache",
        "ETag": f'"{hashlib.sha256(content).hexdigest()[:20]}"',
    }

    async def send(request: web.Request) -> web.Response:
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        return web.Response(body=content, headers=headers)

    return send


@web.middleware
async def _checked(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        if _is_from_another_origin(request):
            raise PermissionDeniedError("The dashboard takes no request from a page of another origin.")
        return await handler(request)
    except web.HTTPException:
        raise
    except ConnectionError:
        return web.Response(status=400)  # the caller has left, and will not see it
    except Exception as error:
        return gateway.error_response(error)


def _is_from_another_origin(request: web.Request) -> bool:
    if (request.method, request.path) == ("GET", "/") and "Origin" not in request.headers:
        return False  # a link to the dashboard
    # Browsers send this to HTTPS and to localhost. Unlike Host, it is still right behind a proxy.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "Elastrain"
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
