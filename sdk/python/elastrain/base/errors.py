"""The errors that users see. Each message names the cause and, where there is one, the way out."""

import errno
import os
from pathlib import Path


class ElastrainError(Exception):
    """The base of every error that Elastrain raises on purpose."""


class InvalidInputError(ElastrainError):
    """A file, flag or argument is wrong. Commands exit with 2."""


class NotFoundError(ElastrainError):
    """There is no such job, user, node or file."""


class AuthenticationError(ElastrainError):
    """The token is missing, unknown or revoked."""


class PermissionDeniedError(ElastrainError):
    """The token is valid, but does not allow this call."""


class ConflictError(ElastrainError):
    """The call does not suit the present state, as when resuming a job that has ended."""


class LimitError(ElastrainError):
    """The user has reached a limit on their jobs, their storage or their rate of calls."""


class UnavailableError(ElastrainError):
    """No cluster answers."""


def explained(error: OSError, place: str | os.PathLike[str] = "") -> str:
    """The file and the cause, and for a full disk which one it is. `place` stands in for an unknown file."""
    path = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | os.PathLike) else place
    if not (path and error.strerror):
        return f"{error.strerror or error}."
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return f"{path}: {error.strerror}."
    real = Path(os.path.realpath(path))
    disk = next(folder for folder in [real, *real.parents] if os.path.ismount(folder))
    return f"{path}: {error.strerror}. Make room on the disk at {disk}."
