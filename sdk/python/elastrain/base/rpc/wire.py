"""What both ends of a call must agree on."""

import grpc

from elastrain.base import errors

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
PING_INTERVAL_MS = 10_000

OWN_ERROR = "elastrain-error"
"""The trailer of an error that a service has raised, as against one of the connection to it."""

MESSAGE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]


class StaleEtagError(errors.ConflictError):
    """The resource changed after the caller read it."""


CODE_OF_ERROR: dict[type[errors.ElastrainError], grpc.StatusCode] = {
    errors.InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    StaleEtagError: grpc.StatusCode.ABORTED,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
ERROR_OF_CODE = {code: error for error, code in CODE_OF_ERROR.items()}


def code_of(error: errors.ElastrainError) -> grpc.StatusCode:
    known = (CODE_OF_ERROR[kind] for kind in type(error).__mro__ if kind in CODE_OF_ERROR)
    return next(known, grpc.StatusCode.UNKNOWN)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise errors.InvalidInputError(f'"{address}" is not an address. Write HOST:PORT, as in head:7410.')
    return host.strip("[]"), int(port)
