"""The errors that users see. Each message names the cause and, where there is one, the way out."""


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
