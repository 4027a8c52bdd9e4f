"""What the runtime's layers raise to each other."""

_MAX_CAUSE = 400


class NotElastic(Exception):
    """This call has to be left to the framework. The message says why, as a clause."""


class LinkLost(Exception):
    """The other side has gone, fallen silent or failed to prove itself, or this side has closed the link."""


def cause_of(error: BaseException) -> str:
    """One line for `status`. Keras wraps an error in lines about the call, and puts the cause in bold."""
    text = str(error).rpartition("\x1b[1m")[2].partition("\x1b[0m")[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:_MAX_CAUSE]}"
