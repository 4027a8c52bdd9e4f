"""The dashboard's HTTP server."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from types import ModuleType

from elastrain.rpc.server import Guard


@asynccontextmanager
async def serving_dashboard(
    listen: str,
    apis: Mapping[ModuleType, object],
    guard: Guard,
    tls: ssl.SSLContext | None,
    metrics: Callable[[str], Awaitable[bytes]],
) -> AsyncIterator[int]:
    """Yields the bound port. `metrics` takes a bearer token, and returns Prometheus's text for /metrics."""
    yield 0
