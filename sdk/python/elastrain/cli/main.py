"""The command's entry point: its subcommands, and how errors become exit codes."""

import atexit
import gc
import importlib
import io
import os
import sys
from typing import Annotated

import typer

import elastrain
from elastrain.base.errors import ElastrainError, InvalidInputError, explained
from elastrain.cli.examples import epilog_of
from elastrain.cli.output import say

# Each command, and the module that has a function or a Typer group of its name.
_COMMANDS = {
    "Run jobs": {
        "submit": "submit",
        "run": "run",
        **dict.fromkeys(["wait", "cancel", "pause", "resume", "resize", "priority"], "steering"),
        "clean": "job_files",
    },
    "Look at jobs": {
        **dict.fromkeys(["jobs", "status", "compare", "events"], "jobs"),
        **dict.fromkeys(["logs", "outputs"], "job_files"),
        "top": "devices",
        "usage": "usage",
        "dashboard": "admin",
    },
    "Run a cluster": {
        **dict.fromkeys(["up", "down"], "local"),
        **dict.fromkeys(["join", "serve"], "serve"),
        **dict.fromkeys(["login", "users"], "admin"),
        **dict.fromkeys(["nodes", "drain", "undrain"], "devices"),
        "leases": "leases",
        "certificates": "security",
        **dict.fromkeys(["backup", "restore"], "backup"),
        "doctor": "doctor",
        "health": "health",
    },
    "More": {name: name for name in ["verify", "plan", "simulate", "demo"]},
}
_MODULES = {"local": "elastrain_cluster.commands.up"} | {
    name: f"elastrain_cluster.commands.{name}"
    for name in ["serve", "security", "backup", "health", "plan", "simulate", "demo"]
}


def build_app(asked_for: str) -> typer.Typer:
    """With only the command that was asked for, if there is one: building the others would slow it down."""
    everything = [(panel, *command) for panel, commands in _COMMANDS.items() for command in commands.items()]
    chosen = [each for each in everything if each[1] == asked_for]
    app = typer.Typer(
        help="A shared GPU cluster where Keras jobs grow and shrink, and end with the same bits.",
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        add_completion=not chosen,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for panel, name, module_name in chosen or everything:
        command = getattr(
            importlib.import_module(_MODULES.get(module_name, f"elastrain.cli.commands.{module_name}")), name
        )
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panel, epilog=epilog_of(name))
        else:
            app.command(rich_help_panel=panel, epilog=epilog_of(name))(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(elastrain.__version__)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    # Most commands live for a fifth of a second, and make little garbage but many objects by importing.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name must print in any locale
    arguments, command = sys.argv[1:], None
    if arguments[:1] in (["submit"], ["run"]) and "--" in arguments:
        # The parser drops "--", and could then not tell a job file from a command.
        cut = arguments.index("--")
        arguments, command = arguments[:cut], arguments[cut + 1 :]
    try:
        build_app(arguments[0] if arguments else "")(arguments, prog_name="elastrain", obj=command)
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
