"""How a cluster's certificate authority reaches its clients, and which certificate this process shows.

With TLS, every token is `SECRET~AUTHORITY`, where the second part is the authority's certificate. So whoever
has a token trusts that authority and no other, and never falls back to plain text. Only the secret is sent.
"""

import base64
import binascii
import contextlib
import ipaddress
import logging
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from elastrain.base.errors import AuthenticationError, ElastrainError, InvalidInputError

if TYPE_CHECKING:
    import ssl

SERVER_NAME = "elastrain"
"""In every server's certificate, so that a client may reach it under any address."""

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "server.pem", "server-key.pem"

_MARK = "~MI"  # how the second part begins, as any certificate does in base64
_BEGIN, _END = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"


@dataclass(frozen=True)
class Identity:
    """A folder with the three files above."""

    folder: Path
    renew: Callable[[], None] = field(default=lambda: None, compare=False)
    """Replaces the certificate if that is due."""

    def current_certificate(self) -> bytes:
        """Servers ask at each handshake, so they show a renewed certificate without a restart."""
        try:
            self.renew()
        except (OSError, ElastrainError) as error:  # the old one has months left
            logging.getLogger(__name__).warning("The certificate cannot be renewed: %s", error)
        return self.read(CERTIFICATE_FILE)

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise InvalidInputError(
                f"{self.folder / name}: {error.strerror}. `elastrain certificates` makes it."
            ) from None

    def for_https(self) -> "ssl.SSLContext":
        import ssl

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.folder / CERTIFICATE_FILE, self.folder / KEY_FILE)
        shown, latest = self.read(CERTIFICATE_FILE), context

        def use_the_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            nonlocal shown, latest
            if (current := self.current_certificate()) != shown:
                shown, latest = current, self.for_https()
            connection.context = latest

        context.sni_callback = use_the_latest
        return context


_identity: ContextVar[Identity | None] = ContextVar("identity", default=None)


@contextlib.contextmanager
def presenting(shown: Identity | None) -> Iterator[None]:
    """Every server that is started inside this block uses TLS."""
    token = _identity.set(shown)
    try:
        yield
    finally:
        _identity.reset(token)


def identity() -> Identity | None:
    return _identity.get()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_authority() -> bytes | None:
    return shown.read(AUTHORITY_FILE) if (shown := identity()) else None


def secret_of(token: str) -> str:
    return token.partition(_MARK)[0]


def pinned(token: str, authority: bytes | None) -> str:
    if authority is None:
        return secret_of(token)
    body = authority.decode().partition(_BEGIN)[2].partition(_END)[0]
    return f"{secret_of(token)}~{base64.urlsafe_b64encode(base64.b64decode(body)).decode().rstrip('=')}"


def authority_in(token: str) -> bytes | None:
    """As PEM."""
    if not (packed := token.removeprefix(secret_of(token))[1:]):
        return None
    try:
        der = base64.urlsafe_b64decode(packed + "==")
    except binascii.Error:
        der = b""
    if len(der) != 4 + int.from_bytes(der[2:4]):  # a certificate begins with its own length
        raise AuthenticationError("The token is cut short or damaged. Copy all of it again.")
    return f"{_BEGIN}\n{base64.encodebytes(der).decode()}{_END}\n".encode()


def authority_for(token: str) -> bytes | None:
    """What a client with this token trusts. None: the cluster has no TLS."""
    if (authority := authority_in(token)) or not (path := os.getenv("ELASTRAIN_CA_FILE")):
        return authority
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"ELASTRAIN_CA_FILE: {path}: {error.strerror}.") from None
