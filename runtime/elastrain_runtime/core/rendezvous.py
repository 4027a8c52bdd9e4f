"""How a job's workers reach each other.

Both sides prove the job's secret, inside TLS if they are machines apart.
"""

import contextlib
import hmac
import ipaddress
import os
import socket
import ssl
import struct
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from elastrain_runtime.core.errors import LinkLost
from elastrain_runtime.core.link import Header, Link
from elastrain_runtime.core.node import Settings

_PLAIN, _TLS = b"P", b"T"
_NONCE_BYTES = _PROOF_BYTES = 32
_GREETING_SECONDS = 10.0
_MAX_GREETINGS = 64
"""At a time. Anyone can open a connection, so each that has proved nothing yet must cost little."""

OnLink = Callable[[Header, Link], None]


class Network(Protocol):
    def listen(self, on_link: OnLink) -> str:
        """Returns the address.

        `on_link` gets each caller's first message, on a thread of that caller's own.
        """

    def dial(self, address: str, hello: Header) -> Link:
        """Raises LinkLost."""


@dataclass(frozen=True)
class Credentials:
    secret: str
    authority: str
    """As PEM. Every node derives the same one from the secret."""
    certificate_and_key: str


class Rendezvous:
    def __init__(self, host: str, credentials: Credentials, patience_seconds: float) -> None:
        self._host, self._credentials, self._patience = host, credentials, patience_seconds
        self._greetings = threading.BoundedSemaphore(_MAX_GREETINGS)

    def listen(self, on_link: OnLink) -> str:
        family, _, _, _, address = socket.getaddrinfo(self._host, 0, type=socket.SOCK_STREAM)[0]
        server = socket.create_server(address, family=family)

        def accept() -> None:
            while self._greetings.acquire():
                try:
                    caller = server.accept()[0]
                except OSError:  # out of descriptors, say
                    self._greetings.release()
                    threading.Event().wait(0.1)
                else:
                    threading.Thread(target=self._greet, args=(caller, on_link), daemon=True).start()

        threading.Thread(target=accept, name="rendezvous", daemon=True).start()
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"{host}:{server.getsockname()[1]}"

    def dial(self, address: str, hello: Header) -> Link:
        host, _, port = address.rpartition(":")
        try:
            with contextlib.ExitStack() as on_failure:
                connection = socket.create_connection((host.strip("[]"), int(port)), _GREETING_SECONDS)
                on_failure.enter_context(connection)
                connection.sendall(_PLAIN if stays_on_this_machine(connection) else _TLS)
                if not stays_on_this_machine(connection):
                    connection = on_failure.enter_context(self._client_context().wrap_socket(connection))
                link = self._proved(connection, b"caller", b"listener")
                on_failure.pop_all()
        except OSError as error:
            raise LinkLost(str(error)) from None
        link.send(hello)
        return link

    def _greet(self, connection: socket.socket, on_link: OnLink) -> None:
        try:
            connection.settimeout(_GREETING_SECONDS)
            if connection.recv(1) != _PLAIN or not stays_on_this_machine(connection):
                connection = self._server_context().wrap_socket(connection, server_side=True)
            link = self._proved(connection, b"listener", b"caller")
            hello = link.receive(_GREETING_SECONDS)[0]
        except (OSError, LinkLost):
            connection.close()
            return
        finally:
            self._greetings.release()
        on_link(hello, link)

    def _proved(self, connection: socket.socket, own_role: bytes, other_role: bytes) -> Link:
        """A proof is bound to both addresses, so that nobody in between can pass it on."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        is_plain = not isinstance(connection, ssl.SSLSocket)
        ports = sorted([connection.getsockname()[1], connection.getpeername()[1]]) if is_plain else [0, 0]

        def proof(role: bytes, nonce: bytes) -> bytes:
            message = role + nonce + struct.pack("!HH", *ports)
            return hmac.digest(self._credentials.secret.encode(), message, "sha256")

        own_nonce = os.urandom(_NONCE_BYTES)
        connection.sendall(own_nonce)
        connection.sendall(proof(own_role, _exactly(connection, _NONCE_BYTES)))
        if not hmac.compare_digest(_exactly(connection, _PROOF_BYTES), proof(other_role, own_nonce)):
            raise ConnectionRefusedError("the other side does not know the job's secret")
        # A machine that vanishes closes nothing, and a worker may wait for its chief for hours.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        return Link(connection, self._patience)

    def _client_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
        context.load_verify_locations(cadata=self._credentials.authority)
        return context

    def _server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
        with tempfile.TemporaryFile("w+") as nameless:  # ssl reads keys only from files
            nameless.write(self._credentials.certificate_and_key)
            nameless.flush()
            context.load_cert_chain(f"/proc/self/fd/{nameless.fileno()}")
        return context


def silence_seconds() -> float:
    """After which a worker that makes no progress is dropped."""
    return float(os.getenv("ELASTRAIN_SILENCE_SECONDS", "30"))


def network_of(settings: Settings) -> Rendezvous:
    credentials = Credentials(settings.secret, settings.authority, settings.certificate_and_key)
    return Rendezvous(settings.host, credentials, silence_seconds())


def stays_on_this_machine(connection: Any) -> bool:
    own, other = connection.getsockname()[0], connection.getpeername()[0]
    return bool(own == other or ipaddress.ip_address(other).is_loopback)


def _exactly(connection: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := connection.recv(size - len(received))):
            raise ConnectionResetError("the connection was closed")
        received += more
    return received
