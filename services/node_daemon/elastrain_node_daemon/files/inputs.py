"""Puts a job's inputs into its working directory, as links to a folder that it can only read."""

import os
from collections.abc import Callable
from pathlib import Path

from elastrain.base.blobs.transfer import Blobs
from elastrain.base.errors import ElastrainError
from elastrain.base.rpc.connection import Connection
from elastrain.v1.node_service_pb2 import Assignment, GetInputsRequest
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_kit.job_folders import JobFolders
from elastrain_node_daemon.files.input_cache import InputCache


def place_inputs(
    assignment: Assignment,
    connection: Connection,
    cache: InputCache,
    root: Path,
    folders: JobFolders,
    account: int | None,
    should_stop: Callable[[], bool],
) -> None:
    """Once its upload is unpacked. `root` is the folder that will hold them."""

    def go_on(*progress: int) -> None:
        if should_stop():
            raise ElastrainError("It was stopped as its inputs were fetched.")

    inputs = NodeServiceStub(connection.channel).GetInputs(GetInputsRequest(worker_id=assignment.worker_id))
    cache.lay_out(
        inputs.files, assignment.user, root, lambda job_id: Blobs(connection, f"jobs/{job_id}", go_on), go_on
    )
    if account is not None:  # through its group, since an owner could make them writable
        os.chown(root, -1, account)
        root.chmod(0o750)
    for name in assignment.spec.inputs:
        (folders.work / name).symlink_to(root / name)
    folders.remember_upload()  # so that the links are not taken for its outputs
