"""A node fetches each file of an input once."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastrain.base.blobs.listing import digest_of
from elastrain.base.errors import ElastrainError
from elastrain.v1.folder_pb2 import Folder, FolderEntry
from elastrain_node_daemon.files.input_cache import InputCache

CONTENT = b"weights"
MODEL = FolderEntry(path="in/model", digest=digest_of(CONTENT), size_bytes=len(CONTENT))


class Node:
    def __init__(self, folder):
        self.folder, self.cache, self.fetches = folder, InputCache(folder / "inputs"), []

    def unpack(self, entries, root):
        for entry in entries:
            self.fetches.append(entry.digest)
            (root / entry.path).write_bytes(CONTENT)

    def start(self, worker, user="ann", entries=(MODEL,)):
        root = self.folder / str(worker)
        self.cache.lay_out({"1": Folder(entries=entries)}, user, root, lambda job: self, lambda: None)
        return root / "in/model"


def test_workers_that_start_together_fetch_once_and_users_share_nothing(tmp_path):
    node = Node(tmp_path)
    with ThreadPoolExecutor(5) as pool:
        assert {path.read_bytes() for path in pool.map(node.start, range(5))} == {CONTENT}
    assert len(node.fetches) == 1
    node.start(5, "bob")
    assert len(node.fetches) == 2


def test_a_file_that_a_job_has_changed_is_fetched_again(tmp_path):
    node = Node(tmp_path)
    (path := node.start(1)).chmod(0o644)
    path.write_bytes(b"changed")
    assert node.start(2).read_bytes() == CONTENT


def test_only_files_that_no_worker_has_are_evicted(tmp_path):
    node = Node(tmp_path)
    path = node.start(1)
    node.cache.evict(coming_bytes=2**60)
    assert path.stat().st_nlink == 2
    path.unlink()
    node.cache.evict(coming_bytes=2**60)
    assert os.listdir(tmp_path / "inputs/user-ann") == []


def test_nothing_is_written_outside_the_workers_folder(tmp_path):
    with pytest.raises(ElastrainError, match="leads out"):
        Node(tmp_path).start(1, entries=[FolderEntry(path="../out/model", digest=MODEL.digest)])
    assert not (tmp_path / "out").exists()
