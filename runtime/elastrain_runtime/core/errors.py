"""What the runtime's layers raise to each other, and how it tells the user."""

import sys

_MAX_CAUSE = 400


class NotElastic(Exception):
    """This call has to be left to the framework. The message says why, as a clause."""


class LinkLost(Exception):
    """The other side has gone, fallen silent or failed to prove itself, or this side has closed the link."""


class Declined(Exception):
    """This added worker cannot take part, and nor could another like it. The message is a clause."""


class Drift(Exception):
    """Replicas that should be equal are not. The message is a clause."""


class Inexact(Exception):
    """A resume would not go on as the job would have without the stop. The message is a clause."""


def cause_of(error: BaseException) -> str:
    """One line for `status`. Keras wraps an error in lines about the call, and puts the cause in bold."""
    text = str(error).rpartition("\x1b[1m")[2].partition("\x1b[0m")[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:_MAX_CAUSE]}"


def say(sentence: str) -> None:
    print(f"elastrain: {sentence}", file=sys.stderr)
