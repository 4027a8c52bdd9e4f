"""The flags with which `up`, `join` and `serve node` say what jobs may reach."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

_PANEL = "What jobs reach"

IsolateUsers = Annotated[
    bool | None,
    typer.Option(
        help="Insist on keeping users apart, admins too. Or decline it, and let every job reach all that "
        "this account can. Default: keep them apart, or else take only admins' jobs.",
        rich_help_panel=_PANEL,
    ),
]
InheritEnv = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        envvar="ELASTRAIN_INHERIT_ENV",
        help="Give every job this variable too. Can be repeated, and can hold a *.",
        rich_help_panel=_PANEL,
    ),
]
Share = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH",
        envvar="ELASTRAIN_SHARE",
        help="Show every job this, although it lies in a private folder. Can be repeated.",
        rich_help_panel=_PANEL,
    ),
]
Hide = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH",
        envvar="ELASTRAIN_HIDE",
        help="Hide this from jobs. Can be repeated.",
        rich_help_panel=_PANEL,
    ),
]
Containers = Annotated[
    str | None,
    typer.Option(
        metavar="podman|docker|none",
        envvar="ELASTRAIN_CONTAINERS",
        help="What runs jobs that have an image. Default: Podman, if it is installed.",
        rich_help_panel=_PANEL,
    ),
]
AllowMount = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH[:rw]",
        envvar="ELASTRAIN_ALLOW_MOUNT",
        help="Let jobs mount this folder, or one inside it. Can be repeated.",
        rich_help_panel=_PANEL,
    ),
]


def absolute(paths: Sequence[Path] | None) -> list[Path]:
    return [path.expanduser().absolute() for path in paths or []]
