"""Makes a cluster's certificate authority, and the certificates that its servers show."""

import datetime
import functools
import hmac
import ipaddress
import socket
import threading
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from elastrain.base.errors import InvalidInputError
from elastrain.base.home import write_private
from elastrain.base.rpc import tls

AUTHORITY_KEY_FILE = "ca-key.pem"

_LONG_LIFE = datetime.timedelta(days=3650)
_SHORT_LIFE = datetime.timedelta(
    days=820
)  # Safari refuses over 825 days, even from an authority of one's own
_CLOCKS_DIFFER = datetime.timedelta(days=2)
_RENEWAL_MARGIN = _SHORT_LIFE / 3

_issuing = threading.Lock()


class Credentials(NamedTuple):
    """As PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def ensure_certificates(folder: Path, hosts: Iterable[str], spare: Path | None = None) -> tls.Identity:
    """Makes what is missing. With the authority's key, the server's certificate gains hosts and is renewed.

    `spare` takes the server's certificate, for a folder that cannot be written.
    """
    if not (folder / tls.AUTHORITY_FILE).exists():
        key = ec.generate_private_key(ec.SECP256R1())
        write_private(folder / AUTHORITY_KEY_FILE, _key_pem(key).decode())
        write_private(folder / tls.AUTHORITY_FILE, _authority(key).decode())
    if not (folder / AUTHORITY_KEY_FILE).exists():
        return tls.Identity(folder)
    names = {_general_name(host) for host in [tls.SERVER_NAME, "localhost", "127.0.0.1", *hosts]}
    renew = functools.partial(_issue_if_due, folder, spare or folder, names | _names_in(folder), _SHORT_LIFE)
    renew()
    return tls.Identity(spare or folder, renew)


def issue_for_services(folder: Path, target: Path) -> None:
    """For servers that must not have the authority's key. They cannot renew, and no browser visits them."""
    if target.resolve() == folder.resolve():
        raise InvalidInputError("The services' certificate needs a folder of its own.")
    _issue_if_due(folder, target, _names_in(folder), _LONG_LIFE)


def _issue_if_due(folder: Path, target: Path, names: set[x509.GeneralName], life: datetime.timedelta) -> None:
    issuer = tls.Identity(folder)
    with _issuing:
        authority = issuer.read(tls.AUTHORITY_FILE)
        shown = _certificate_in(target)
        if shown and _will_do(shown, x509.load_pem_x509_certificate(authority), names, life):
            return
        # The key stays, so that a renewal replaces one file, and no reader meets a mismatched pair.
        if not (target / tls.KEY_FILE).exists():
            write_private(target / tls.KEY_FILE, _key_pem(ec.generate_private_key(ec.SECP256R1())).decode())
        key, signer = _key_in(target / tls.KEY_FILE), _key_in(folder / AUTHORITY_KEY_FILE)
        if target != folder:
            write_private(target / tls.AUTHORITY_FILE, authority.decode())
        certificate = _server(key, signer, names | _names_in(target), life)
        write_private(target / tls.CERTIFICATE_FILE, certificate.decode())


def _will_do(
    shown: x509.Certificate,
    authority: x509.Certificate,
    names: Collection[x509.GeneralName],
    life: datetime.timedelta,
) -> bool:
    try:
        shown.verify_directly_issued_by(authority)
    except (InvalidSignature, ValueError):
        return False
    begins, ends = shown.not_valid_before_utc, shown.not_valid_after_utc
    is_current = begins <= _now() < ends - _RENEWAL_MARGIN
    return is_current and ends - begins == life + _CLOCKS_DIFFER and _names_of(shown).issuperset(names)


def _certificate_in(folder: Path) -> x509.Certificate | None:
    """None where it is missing, or its key is."""
    if not all((folder / name).exists() for name in (tls.CERTIFICATE_FILE, tls.KEY_FILE)):
        return None
    try:
        return x509.load_pem_x509_certificate(tls.Identity(folder).read(tls.CERTIFICATE_FILE))
    except ValueError:
        return None


def _names_in(folder: Path) -> set[x509.GeneralName]:
    return _names_of(shown) if (shown := _certificate_in(folder)) else set()


def _names_of(shown: x509.Certificate) -> set[x509.GeneralName]:
    return set(shown.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _key_in(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(tls.Identity(path.parent).read(path.name), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InvalidInputError(f"{path} is not a key that `elastrain certificates` made.")
    return key


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def own_hosts(listening_on: str) -> list[str]:
    """The names under which a browser may come."""
    hosts = [socket.gethostname(), listening_on]
    return [host for host in hosts if host.isascii() and host not in ("", "0.0.0.0", "::")]


def group_credentials(group_secret: str) -> Credentials:
    """For a job's own servers. All who know the secret derive the same authority, and nobody else can."""
    number = int.from_bytes(hmac.digest(group_secret.encode(), b"authority", "sha256")[:31]) + 1
    signer, key = ec.derive_private_key(number, ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    certificate = _server(key, signer, [x509.DNSName(tls.SERVER_NAME)], _LONG_LIFE)
    return Credentials(_authority(signer), certificate, _key_pem(key))


def _authority(key: ec.EllipticCurvePrivateKey) -> bytes:
    """It is part of every token, so it is kept small."""
    usage = x509.KeyUsage(False, False, False, False, False, True, False, False, False)  # signs certificates
    draft = _draft("Elastrain CA", key, _LONG_LIFE).add_extension(
        x509.BasicConstraints(True, 0), critical=True
    )
    draft = draft.add_extension(usage, critical=True)
    draft = draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    return draft.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _server(
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    names: Iterable[x509.GeneralName],
    life: datetime.timedelta,
) -> bytes:
    draft = _draft(tls.SERVER_NAME, key, life)
    for extension in (
        x509.SubjectAlternativeName(sorted(names, key=str)),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        draft = draft.add_extension(extension, critical=False)
    return draft.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _draft(
    subject: str, key: ec.EllipticCurvePrivateKey, life: datetime.timedelta
) -> x509.CertificateBuilder:
    now = _now()
    return x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Elastrain CA")]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number() >> 96 | 1,
        not_valid_before=now - _CLOCKS_DIFFER,
        not_valid_after=now + life,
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
