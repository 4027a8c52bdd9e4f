"""The stacks of a worker's Python processes."""

from google.protobuf import json_format

from elastrain.base.errors import ConflictError
from elastrain.v1.tunnel_service_pb2 import WorkerStacks
from elastrain_node_daemon.files.log_reader import forms_of, masked
from elastrain_node_daemon.launch.interactive import LENT, find_py_spy
from elastrain_node_daemon.tunnels.entrances import ENDED, start_beside
from elastrain_node_daemon.worker import Inside

_MAX_BYTES = 8 * 1024**2
_PATIENCE_SECONDS = 13.0
_MAX_COMMAND_CHARACTERS = 300


def stacks_of(worker: Inside) -> WorkerStacks:
    if not (py_spy := find_py_spy()):
        raise ConflictError("Its node has no py-spy. Install Elastrain there again.")
    if worker.assignment.spec.image:
        py_spy = str(LENT / "py-spy")
    with start_beside(worker, "stacks", [py_spy]) as connection, connection.makefile("rb") as output:
        connection.settimeout(_PATIENCE_SECONDS)
        try:
            said = output.read(_MAX_BYTES)
        except OSError:
            raise ConflictError("Reading its stacks took too long.") from None
    said = masked(said, forms_of(worker.assignment.spec.secrets.values()))
    try:
        stacks = json_format.Parse(said, WorkerStacks())
    except (json_format.ParseError, UnicodeError):
        cause = said[-300:].decode(errors="replace").strip() or ENDED
        raise ConflictError(f"Its stacks could not be read. {cause}") from None
    for process in stacks.processes:  # only now, or a secret could be cut in two
        process.command = process.command[:_MAX_COMMAND_CHARACTERS]
    return stacks
