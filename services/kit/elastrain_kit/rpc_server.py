"""The serving side: a gRPC server with health and reflection, whose every other call passes a guard."""

import asyncio
import hmac
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from elastrain.base import tracing
from elastrain.base.errors import AuthenticationError, ElastrainError
from elastrain.base.rpc import tls, wire

log = logging.getLogger(__name__)

Guard = Callable[[str, str], Awaitable[object]]
"""Takes a method's full name and a token, and returns the caller or raises."""

WhileValid = Callable[[str], AbstractAsyncContextManager[object]]
"""Takes a token, and returns a block that raises once the token has ended."""

_MAX_DETAIL_CHARACTERS = 600  # percent-encoded, this still fits gRPC's limit on trailers
_OPTIONS = [
    *wire.MESSAGE_OPTIONS,
    # Past a thousand, calls that have not been picked up are cancelled, as when 500 nodes start jobs at once.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
    ("grpc.so_reuseport", 0),  # else two servers silently share a port
    ("grpc.http2.min_ping_interval_without_data_ms", wire.PING_INTERVAL_MS // 2),
    # Else the `exec` of a laptop that has vanished would go on for two hours.
    ("grpc.keepalive_time_ms", 300_000),
]


class _HungUpError(Exception):
    """The caller has left in the middle of a stream, as `logs | head` does."""


def service_token_guard(service_token: str) -> Guard:
    async def guard(method: str, token: str) -> None:
        if not hmac.compare_digest(tls.secret_of(token).encode(), tls.secret_of(service_token).encode()):
            raise AuthenticationError("This call needs the cluster's service token.")

    return guard


@asynccontextmanager
async def serving(
    service: str,
    listen: str,
    apis: Mapping[ModuleType, object],
    guard: Guard,
    calls: Counter[tuple[str, str]] | None = None,
    while_valid: WhileValid = nullcontext,
) -> AsyncIterator[str]:
    """Serve `apis`, each given with the generated module of its service, and yield the bound address.

    An API's methods take the request, and the caller that the guard returned. `calls` counts them by name and
    status. Streams run inside `while_valid`.
    """
    calls = Counter() if calls is None else calls
    host, _ = wire.split_address(listen)
    server = grpc.aio.server(options=_OPTIONS)
    health_api = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_api, server)
    names = []
    for module, api in apis.items():
        (descriptor,) = module.DESCRIPTOR.services_by_name.values()
        names.append(descriptor.full_name)
        handlers = {
            m.name: _handler(service, m, getattr(api, m.name), guard, while_valid, calls)
            for m in descriptor.methods
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
        )
        await health_api.set(descriptor.full_name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        if identity := tls.identity():
            port = server.add_secure_port(listen, _credentials(identity))
        else:
            port = server.add_insecure_port(listen)
    except RuntimeError:
        raise ElastrainError(
            f"The {service} cannot listen on {listen}: the port is taken, or the address is not this "
            "machine's. Choose another port."
        ) from None
    await server.start()
    try:
        yield wire.join_address(host, port)
    finally:
        await server.stop(grace=0.2)


def _credentials(identity: tls.Identity) -> grpc.ServerCredentials:
    def current() -> grpc.ServerCertificateConfiguration:
        certificate = identity.current_certificate()
        return grpc.ssl_server_certificate_configuration([(identity.read(tls.KEY_FILE), certificate)])

    return grpc.dynamic_ssl_server_credentials(current(), current)


def _handler(
    service: str,
    method: MethodDescriptor,
    implementation: Callable[..., Any],
    guard: Guard,
    while_valid: WhileValid,
    calls: Counter[tuple[str, str]],
) -> Any:
    is_stream = method.server_streaming or method.client_streaming

    @asynccontextmanager
    async def guarded(context: Any) -> AsyncIterator[object]:
        metadata = dict(context.invocation_metadata() or ())
        token = metadata.get("authorization", "").removeprefix("Bearer").strip()
        try:
            caller = await guard(method.full_name, token)
            with tracing.continued_span(service, method.name, metadata.get("traceparent", "")):
                async with while_valid(token) if is_stream else nullcontext():
                    yield caller
            calls[method.name, "OK"] += 1
        except asyncio.CancelledError:
            calls[method.name, "CANCELLED"] += 1
            raise
        except _HungUpError:
            calls[method.name, "CANCELLED"] += 1
        except ElastrainError as error:
            code = wire.code_of(error)
            calls[method.name, code.name] += 1
            await context.abort(code, str(error)[:_MAX_DETAIL_CHARACTERS], ((wire.OWN_ERROR, "1"),))
        except Exception:
            # gRPC would send the exception's text, which can hold another user's data.
            log.exception("%s failed", method.name, extra={"traceparent": metadata.get("traceparent", "")})
            calls[method.name, "INTERNAL"] += 1
            await context.abort(grpc.StatusCode.INTERNAL, f"The {service} failed. Its log has the cause.")

    async def single_reply(request: Any, context: Any) -> Any:
        async with guarded(context) as caller:
            return await implementation(request, caller)

    async def streamed_reply(request: Any, context: Any) -> None:
        async with guarded(context) as caller, aclosing(implementation(request, caller)) as replies:
            async for reply in replies:
                try:
                    await context.write(reply)
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    raise _HungUpError from None

    codecs: dict[str, Any] = {
        "request_deserializer": GetMessageClass(method.input_type).FromString,
        "response_serializer": GetMessageClass(method.output_type).SerializeToString,
    }
    if method.server_streaming and method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(streamed_reply, **codecs)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(streamed_reply, **codecs)
    if method.client_streaming:
        return grpc.stream_unary_rpc_method_handler(single_reply, **codecs)
    return grpc.unary_unary_rpc_method_handler(single_reply, **codecs)
