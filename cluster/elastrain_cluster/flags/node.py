"""The flags that `up`, `join` and `serve node` share."""

import inspect
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import InvalidInputError
from elastrain_cluster.flags.groups import Command, with_group
from elastrain_cluster.flags.values import seconds_of, size_of

if TYPE_CHECKING:
    from elastrain_node_daemon.service import NodeOptions

_PANEL = "What jobs reach"

Slots = Annotated[
    int | None, typer.Option(min=0, max=1024, metavar="N", help="Offer N CPU slots, not the GPUs.")
]
SlotMemory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Each slot's memory. Default: an equal share.")
]
Cpus = Annotated[
    int | None,
    typer.Option(min=0, max=2**20, metavar="N", help="CPUs that jobs may book. Default: cores plus slots."),
]
NodeName = Annotated[str | None, typer.Option("--name", metavar="NAME", help="The node's name.")]
NodeHost = Annotated[
    str | None,
    typer.Option("--host", metavar="ADDRESS", help="Where other nodes reach this one. Default: found."),
]
TrustedNetwork = Annotated[
    bool,
    typer.Option(
        "--trusted-network", help="Let NCCL, which does not encrypt, send gradients to other such nodes."
    ),
]
Grace = Annotated[str, typer.Option(metavar="TIME", help="From a worker's SIGTERM to its SIGKILL.")]
HostMemory = Annotated[
    str | None, typer.Option("--memory", metavar="SIZE", help="Host memory that jobs may book. Default: all.")
]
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


@dataclass(frozen=True)
class NodeFlags:
    """As they were typed. Each field has the name of its flag."""

    slots: Slots = None
    slot_memory: SlotMemory = None
    cpus: Cpus = None
    name: NodeName = None
    host: NodeHost = None
    grace: Grace = "30s"
    memory: HostMemory = None
    isolate_users: IsolateUsers = None
    inherit_env: InheritEnv = None
    share: Share = None
    hide: Hide = None
    containers: Containers = None
    allow_mount: AllowMount = None
    trusted_network: TrustedNetwork = False

    def options(self, also_hidden: Sequence[Path] = ()) -> "NodeOptions":
        from elastrain.base.mounts import parse_mount
        from elastrain.base.readers.yaml_file import Value
        from elastrain_node_daemon.service import NodeOptions

        if self.containers not in (None, "podman", "docker", "none"):
            raise InvalidInputError(f'--containers: "{self.containers}" is not one of podman, docker, none.')
        certificates = [Path(folder)] if (folder := os.getenv("ELASTRAIN_TLS_DIR")) else []
        return NodeOptions(
            self.name,
            self.host,
            self.slots,
            size_of("--slot-memory", self.slot_memory),
            self.cpus,
            seconds_of("--grace", self.grace),
            memory_bytes=size_of("--memory", self.memory),
            isolate_users=self.isolate_users,
            inherit_env=[name for names in self.inherit_env or [] for name in names.split(",")],
            shared=_absolute(self.share),
            trusts_network=self.trusted_network,
            containers=self.containers,
            mounts=[Value(text, "--allow-mount").parse(parse_mount) for text in self.allow_mount or []],
            hidden=_absolute([*(self.hide or []), *also_hidden, *certificates]),
        )

    def words(self) -> Iterator[str]:
        """For a command in another working directory."""
        given = asdict(replace(self, share=_absolute(self.share), hide=_absolute(self.hide)))
        for name, default in asdict(NodeFlags()).items():
            flag, value = name.replace("_", "-"), given[name]
            if value == default:
                continue
            if isinstance(value, bool):
                yield f"--{flag}" if value else f"--no-{flag}"
            else:
                yield from (f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]))


def takes_node_flags(command: Command) -> Command:
    """Replace the command's parameter `node` by the fields of NodeFlags."""
    return with_group(command, "node", list(inspect.signature(NodeFlags).parameters.values()), NodeFlags)


def _absolute(paths: Sequence[Path] | None) -> list[Path]:
    return [path.expanduser().absolute() for path in paths or []]
