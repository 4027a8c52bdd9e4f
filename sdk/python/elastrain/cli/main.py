"""The command's entry point, and how errors become exit codes."""

import atexit
import gc
import io
import os
import sys

from elastrain import ElastrainError, InvalidInputError, __version__
from elastrain.base.errors import explained
from elastrain.base.printable import say
from elastrain.cli.catalog import COMMANDS, overview


def main() -> None:
    # Most commands live for a fifth of a second, and make little garbage but many objects by importing.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name must print in any locale
    try:
        _run(sys.argv[1:])
    except ElastrainError as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
    except UnicodeError:
        say("error: an argument holds bytes that are not UTF-8.")
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        say(f"error: {explained(error)}")
        sys.exit(1)
    except Exception as error:
        if os.getenv("ELASTRAIN_DEBUG"):
            raise
        say(f"error: this is a bug in Elastrain: {error!r}. ELASTRAIN_DEBUG=1 shows where.")
        sys.exit(1)


def _run(arguments: list[str]) -> None:
    is_completing = "_ELASTRAIN_COMPLETE" in os.environ
    if arguments[:1] == ["--version"]:
        return print(__version__)
    if arguments[:1] in ([], ["-h"], ["--help"]) and not is_completing:
        print(overview(), flush=True)
        sys.exit(0 if arguments else 2)
    from elastrain.cli.app import build_app

    command = None
    if arguments[:1] in (["submit"], ["run"], ["rerun"], ["shell"], ["notebook"]) and "--" in arguments:
        # The parser drops "--", and could then not tell a job file from a command.
        cut = arguments.index("--")
        arguments, command = arguments[:cut], arguments[cut + 1 :]
    words = _words_before_the_cursor() if is_completing else arguments
    build_app(COMMANDS.keys() & words[:1])(arguments, prog_name="elastrain", obj=command)


def _words_before_the_cursor() -> list[str]:
    """As Typer's scripts pass them: bash's with the cursor's place, and the others up to the cursor."""
    if "COMP_CWORD" in os.environ:
        return os.environ["COMP_WORDS"].split()[1 : int(os.environ["COMP_CWORD"])]
    return os.getenv("_TYPER_COMPLETE_ARGS", "").split(" ")[1:-1]
