"""The Typer application. It loads one command, since loading them all would take several times as long."""

import importlib
from collections.abc import Collection
from typing import Any

import typer

from elastrain.base import full_install
from elastrain.cli.catalog import COMMANDS


def build_app(loaded: Collection[str]) -> typer.Typer:
    """With nothing `loaded`, it knows the commands by name: enough to complete one, or to correct a typo."""
    app = typer.Typer(
        callback=lambda: None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in loaded or COMMANDS:
        epilog = "\n\n".join(["Examples:", *(f"elastrain {example}" for example in COMMANDS[name].examples)])
        if not loaded:
            app.command(name, help=COMMANDS[name].summary)(lambda: None)
        elif isinstance(command := _load(name), typer.Typer):
            app.add_typer(command, name=name, epilog=epilog)
        else:
            app.command(name, epilog=epilog)(command)
    return app


def _load(name: str) -> Any:
    if module := COMMANDS[name].module:
        return getattr(importlib.import_module(f"elastrain.cli.commands.{module}"), name)
    return full_install.require(name, f"`elastrain {name}`")
