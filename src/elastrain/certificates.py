"""Makes a cluster's certificate authority, and the certificates that its servers show."""

import datetime
import hmac
import ipaddress
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from elastrain import tls
from elastrain.errors import InvalidInputError
from elastrain.home import write_private

AUTHORITY_KEY_FILE = "ca-key.pem"
_VALID_DAYS = 3650


class Credentials(NamedTuple):
    """As PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def ensure_certificates(folder: Path, hosts: Iterable[str]) -> tls.Identity:
    """Makes what is missing. With the authority's key, it also adds hosts to the server's certificate."""
    identity = tls.Identity(folder)
    if not (folder / tls.AUTHORITY_FILE).exists():
        key = ec.generate_private_key(ec.SECP256R1())
        write_private(folder / AUTHORITY_KEY_FILE, _key_pem(key).decode())
        write_private(folder / tls.AUTHORITY_FILE, _authority(key).decode())
        (folder / tls.CERTIFICATE_FILE).unlink(missing_ok=True)
    if not (folder / AUTHORITY_KEY_FILE).exists():
        return identity
    names = {_general_name(host) for host in [tls.SERVER_NAME, "localhost", "127.0.0.1", *hosts]}
    if (folder / tls.CERTIFICATE_FILE).exists():
        shown = x509.load_pem_x509_certificate(identity.read(tls.CERTIFICATE_FILE))
        named = set(shown.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
        if names <= named:
            return identity
        names |= named
    signer = serialization.load_pem_private_key(identity.read(AUTHORITY_KEY_FILE), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    (folder / tls.CERTIFICATE_FILE).unlink(missing_ok=True)  # so that a crash leaves no mismatched pair
    write_private(folder / tls.KEY_FILE, _key_pem(key).decode())
    write_private(folder / tls.CERTIFICATE_FILE, _server(key, signer, names).decode())
    return identity


def own_hosts(listening_on: str) -> list[str]:
    """The names under which a browser may come."""
    hosts = [socket.gethostname(), listening_on]
    return [host for host in hosts if host.isascii() and host not in ("", "0.0.0.0", "::")]


def group_credentials(group_secret: str) -> Credentials:
    """For a job's own servers. All who know the secret derive the same authority, and nobody else can."""
    number = int.from_bytes(hmac.digest(group_secret.encode(), b"authority", "sha256")[:31]) + 1
    signer, key = ec.derive_private_key(number, ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    return Credentials(
        _authority(signer), _server(key, signer, [x509.DNSName(tls.SERVER_NAME)]), _key_pem(key)
    )


def _authority(key: ec.EllipticCurvePrivateKey) -> bytes:
    """It is part of every token, so it is kept small."""
    usage = x509.KeyUsage(False, False, False, False, False, True, False, False, False)  # signs certificates
    draft = _draft("Elastrain CA", key).add_extension(x509.BasicConstraints(True, 0), critical=True)
    draft = draft.add_extension(usage, critical=True)
    draft = draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    return draft.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _server(
    key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, names: Iterable[x509.GeneralName]
) -> bytes:
    draft = _draft(tls.SERVER_NAME, key)
    for extension in (
        x509.SubjectAlternativeName(sorted(names, key=str)),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        draft = draft.add_extension(extension, critical=False)
    return draft.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Elastrain CA")]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number() >> 96 | 1,
        not_valid_before=now - datetime.timedelta(days=2),  # clocks differ
        not_valid_after=now + datetime.timedelta(days=_VALID_DAYS),
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host or not host.isascii() or set(host) & set(" /:"):
            raise InvalidInputError(f'"{host}" is not a host name or an IP address.') from None
        return x509.DNSName(host)


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
