"""The calling side: a blocking channel that adds the token and the trace, and raises Elastrain's errors."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import grpc

from elastrain.base import backoff, tracing
from elastrain.base.errors import AuthenticationError, ElastrainError, UnavailableError
from elastrain.base.rpc import tls, wire

T = TypeVar("T")

CALL_TIMEOUT_SECONDS = 30.0
_FRESH_CHANNEL_SECONDS = 5.0

_OPTIONS = [
    *wire.MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # else `http_proxy` captures even loopback
    ("grpc.keepalive_time_ms", wire.PING_INTERVAL_MS),
    ("grpc.http2.ping_timeout_ms", wire.PING_INTERVAL_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # a new connection must not inherit another's back-off
]
_NO_ANSWER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Replies:
    """Of a call that streams both ways. Unlike a generator, another thread can cancel it."""

    def __init__(self, call: Any, translate: Callable[[grpc.RpcError], ElastrainError]) -> None:
        self._call, self._translate = call, translate

    def __iter__(self) -> "Replies":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._call)
        except grpc.RpcError as error:
            raise self._translate(error) from None

    def cancel(self) -> None:
        self._call.cancel()


class Connection:
    def __init__(self, address: str, token: str, authority: bytes | None = None) -> None:
        """With an authority, or a token that carries one, it uses TLS."""
        wire.split_address(address)
        if not (token.isascii() and token.isprintable()):
            raise AuthenticationError("The token holds characters that no token has. Copy it again.")
        self.address = address
        self.token = token
        self.authority = authority or tls.authority_for(token)
        self._is_closed = False
        self._open()

    def _open(self) -> None:
        if self.authority:
            options = [*_OPTIONS, ("grpc.ssl_target_name_override", tls.SERVER_NAME)]
            credentials = grpc.ssl_channel_credentials(self.authority)
            self._channel = grpc.secure_channel(self.address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(self.address, _OPTIONS)
        self._opened_at = time.monotonic()

    def _look_the_name_up_again(self) -> None:
        """A channel waits up to two minutes between look-ups, and no option shortens that. So take a new one.

        The old one is closed as it is collected, since other threads may be about to use it.
        """
        if not self._is_closed and time.monotonic() - self._opened_at > _FRESH_CHANNEL_SECONDS:
            self._open()

    @property
    def channel(self) -> grpc.Channel:
        """For a generated stub, which only ever calls the four factories below."""
        return cast(grpc.Channel, self)

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()

    def unary_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        return self._single_reply(lambda: self._channel.unary_unary(method, **codecs), CALL_TIMEOUT_SECONDS)

    def stream_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        return self._single_reply(lambda: self._channel.stream_unary(method, **codecs), None)

    def unary_stream(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(request: Any) -> Iterator[Any]:
            replies = self._channel.unary_stream(method, **codecs)(request, metadata=self._metadata())
            try:
                yield from replies
            except grpc.RpcError as error:
                raise self._translate(error) from None
            finally:
                replies.cancel()

        return call

    def stream_stream(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(requests: Iterator[Any]) -> Replies:
            started = self._channel.stream_stream(method, **codecs)(requests, metadata=self._metadata())
            return Replies(started, self._translate)

        return call

    def _single_reply(self, bind: Callable[[], Any], default_timeout: float | None) -> Callable[..., Any]:
        def call(request: Any, timeout: float | None = default_timeout) -> Any:
            try:
                return bind()(request, timeout=timeout, metadata=self._metadata())
            except grpc.RpcError as error:
                raise self._translate(error) from None

        return call

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        authorization = ("authorization", f"Bearer {tls.secret_of(self.token)}")
        traceparent = tracing.current_traceparent()
        return (authorization, ("traceparent", traceparent)) if traceparent else (authorization,)

    def _translate(self, error: grpc.RpcError) -> ElastrainError:
        details = error.details() or ""
        if error.code() not in _NO_ANSWER or wire.OWN_ERROR in dict(
            cast(Any, error.trailing_metadata() or ())
        ):
            return wire.ERROR_OF_CODE.get(error.code(), ElastrainError)(details)
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            self._look_the_name_up_again()
        # gRPC tells why it could not connect only in its text.
        if "CERTIFICATE_VERIFY_FAILED" in details:
            return AuthenticationError(
                f"The server at {self.address} is not of the cluster that the token is from."
            )
        if "WRONG_VERSION_NUMBER" in details:
            return UnavailableError(f"The token is of a cluster with TLS, but {self.address} has none.")
        if "failed to connect" in details and "Socket closed" in details:
            return UnavailableError(
                f"{self.address} hung up. If it uses TLS, the token needs its part after the ~."
            )
        return UnavailableError(f"Nothing answers at {self.address}.")


def patiently(call: Callable[[], T], seconds: float = float("inf")) -> T:
    """Repeat a call that is safe to repeat, while nothing answers, for up to `seconds`."""
    deadline = time.monotonic() + seconds
    delays = backoff.delays(0.05, 1.0)
    while True:
        try:
            return call()
        except UnavailableError:
            if time.monotonic() + (delay := next(delays)) > deadline:
                raise
        time.sleep(delay)
