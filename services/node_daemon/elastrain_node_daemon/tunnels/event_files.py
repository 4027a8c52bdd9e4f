"""What a running worker has added to TensorBoard's event files. Unlike `outputs`, it stores nothing."""

import contextlib
import os
import posixpath

from elastrain.v1.tunnel_service_pb2 import ReadEventFilesRequest, ReadEventFilesResponse
from elastrain_kit.job_folders import OUTPUT, WORK, JobFolders
from elastrain_node_daemon.files.copies import JobsFile
from elastrain_node_daemon.worker import Inside

_REPLY_BYTES = 2 * 1024**2


def read_event_files(worker: Inside, request: ReadEventFilesRequest) -> ReadEventFilesResponse:
    folders, reply, room = JobFolders(worker.tree.job_root), ReadEventFilesResponse(), _REPLY_BYTES
    files = {
        path.partition("/")[2]: (path, status.st_size)
        for path, status in sorted(folders.changes([WORK, OUTPUT]).files.items(), reverse=True)
        if "tfevents" in posixpath.basename(path)
    }
    for name, (path, size) in files.items():
        if room and size > (offset := request.offsets_bytes.get(name, 0)):
            with contextlib.suppress(OSError), JobsFile(folders, path, worker.account).open("rb") as file:
                if data := os.pread(file.fileno(), room, offset):
                    reply.parts.add(path=name, offset_bytes=offset, data=data)
                    room -= len(data)
    return reply
