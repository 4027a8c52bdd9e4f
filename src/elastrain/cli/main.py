"""The command's entry point: its subcommands, and how errors become exit codes."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import elastrain
from elastrain.cli import admin, demo, doctor, jobs, local, plan, serve, simulate, submit
from elastrain.cli.output import say
from elastrain.errors import ElastrainError, InvalidInputError

app = typer.Typer(
    help="A shared GPU cluster where Keras jobs grow and shrink, and end with the same bits.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PANELS: dict[str, list[Callable[..., None]]] = {
    "Run jobs": [
        submit.submit,
        submit.run,
        jobs.wait,
        jobs.cancel,
        jobs.pause,
        jobs.resume,
        jobs.resize,
        jobs.priority,
    ],
    "Look at jobs": [jobs.jobs, jobs.status, jobs.logs, jobs.outputs, jobs.events],
    "Run a cluster": [
        local.up,
        local.down,
        serve.join,
        admin.drain,
        admin.undrain,
        admin.login,
        doctor.doctor,
    ],
    "More": [plan.plan, simulate.simulate, demo.demo],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
for _name, _group in [("nodes", admin.nodes_app), ("users", admin.users_app), ("serve", serve.app)]:
    app.add_typer(_group, name=_name, rich_help_panel="Run a cluster")


def _print_version(asked: bool) -> None:
    if asked:
        print(elastrain.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    arguments, command = sys.argv[1:], None
    if arguments[:1] in (["submit"], ["run"]) and "--" in arguments:
        # The parser drops "--", and could then not tell a job file from a command.
        cut = arguments.index("--")
        arguments, command = arguments[:cut], arguments[cut + 1 :]
    try:
        app(arguments, prog_name="elastrain", obj=command)
    except ElastrainError as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
    except UnicodeError:
        say("error: an argument holds bytes that are not UTF-8.")
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
