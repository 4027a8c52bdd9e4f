"""The key that seals what must not be stored in the clear: jobs' secrets, and the credentials in a backup.

It lies beside the job manager's folder, or comes in a variable, so no copy of the data holds it.
"""

import base64
import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from elastrain.base.errors import ConflictError, InvalidInputError
from elastrain.base.home import write_private
from elastrain.v1.job_pb2 import JobSpec
from elastrain_kit.cluster_tokens import kept_secret

KEY_VARIABLE = "ELASTRAIN_SECRETS_KEY"
MIN_KEY_CHARACTERS = 32

_MAX_FILE_BYTES = 64 * 1024
_SEALED = "\x01sealed:1:"  # no secret that was typed begins so


class MissingKeyError(ConflictError):
    """None of the keys at hand sealed this."""


class Keyring:
    """The first key seals. Each key opens what it has sealed."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self.keys = list(dict.fromkeys(keys))

    def seal(self, content: bytes) -> bytes:
        return self._cipher.encrypt(content)

    def open(self, sealed: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed)
        except InvalidToken:
            raise MissingKeyError(
                "The job's secrets are sealed with a key that the job manager lacks. Submit the job again, "
                "or have an admin put that key back."
            ) from None

    def sealed(self, spec: JobSpec) -> JobSpec:
        """For the database. An ended job's secrets are empty, and stay so."""
        values = {
            name: _SEALED + self.seal(value.encode()).decode()
            for name, value in spec.secrets.items()
            if value
        }
        return _with_secrets(spec, values)

    def sealed_once(self, stored: JobSpec) -> JobSpec:
        """For a spec from a database that may be older than sealing."""
        return stored if any(v.startswith(_SEALED) for v in stored.secrets.values()) else self.sealed(stored)

    def opened(self, spec: JobSpec) -> JobSpec:
        """For the node that runs the job."""
        values = {
            name: self.open(value.removeprefix(_SEALED).encode()).decode()
            for name, value in spec.secrets.items()
            if value
        }
        return _with_secrets(spec, values)

    def opens(self, spec: JobSpec) -> bool:
        try:
            self.opened(spec)
        except MissingKeyError:
            return False
        return True

    @functools.cached_property
    def _cipher(self) -> MultiFernet:
        digests = [hashlib.sha256(key.encode()).digest() for key in self.keys]
        return MultiFernet([Fernet(base64.urlsafe_b64encode(digest)) for digest in digests])


NO_KEYS = Keyring()
"""For work that never meets a secret. It raises if it does."""


def key_path(folder: Path) -> Path:
    """For the job manager that keeps its state in `folder`."""
    return folder.parent / "secrets-key"


def key_place(folder: Path) -> str:
    return KEY_VARIABLE if os.getenv(KEY_VARIABLE) else str(key_path(folder))


def keyring_of(folder: Path) -> Keyring:
    """The variable's keys, then the file's. Where there is neither, it makes the file."""
    path, keys = key_path(folder), _checked(os.getenv(KEY_VARIABLE, ""), KEY_VARIABLE)
    if not keys and not path.exists():
        kept_secret(path)
    return Keyring(keys + (read_keys(path) if path.exists() else []))


def keep_keys(folder: Path, keys: list[str]) -> None:
    """Adds them to the file, after those that it has."""
    path = key_path(folder)
    kept = read_keys(path) if path.exists() else []
    if set(keys) - set(kept):
        write_private(path, "".join(f"{key}\n" for key in Keyring(kept + keys).keys))


def read_keys(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidInputError(f"Cannot read the key in {path}: {error.strerror}.") from None
    if keys := _checked(text, str(path)):
        return keys
    raise InvalidInputError(f"{path} is empty. Put the secrets key back, or delete the file for a new one.")


def _checked(text: str, place: str) -> list[str]:
    keys = text.replace(",", " ").split()
    if not all(len(key) >= MIN_KEY_CHARACTERS and key.isascii() and key.isprintable() for key in keys):
        raise InvalidInputError(
            f"{place} does not hold a secrets key, which is {MIN_KEY_CHARACTERS} or more random characters "
            "of plain ASCII text."
        )
    return keys


def _with_secrets(spec: JobSpec, values: dict[str, str]) -> JobSpec:
    if not values:
        return spec
    copy = JobSpec()
    copy.CopyFrom(spec)
    copy.secrets.update(values)
    return copy
