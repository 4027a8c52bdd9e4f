"""`outputs` on its own, with a stand-in for the job manager's blobs."""

import errno
import os

import pytest

from elastrain import ConflictError, ElastrainError
from elastrain.base.blobs.listing import digest_of
from elastrain.sdk.files.download import Origin, download
from elastrain.v1.folder_pb2 import FolderEntry


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def fetch_into(folder, files, run=1, job="1", links=None, fails=False, **options):
    contents = {digest_of(text.encode()): text for text in files.values()}

    def fetch(entries, staging):
        for entry in entries:
            (staging / entry.path).write_text(contents[entry.digest])
        if fails:
            raise OSError(errno.ENOSPC, "No space left on device")

    entries = [FolderEntry(path=path, digest=digest_of(text.encode())) for path, text in files.items()]
    entries += [FolderEntry(path=path, link_target=target) for path, target in (links or {}).items()]
    return download(entries, folder, fetch, Origin(job, run), **options)


def texts_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("mine", ["model", "logs"])
def test_a_file_of_the_users_is_not_replaced_and_nothing_else_is_written(out, mine):
    (out / mine).write_text("mine")
    theirs = {"a": "1", "logs/train": "2", "model": "3"}
    with pytest.raises(ConflictError, match=f"Refused to replace {mine} in"):
        fetch_into(out, theirs)
    assert texts_in(out) == {mine: "mine"}

    fetch_into(out, theirs, overwrite=True)
    assert texts_in(out) == theirs


def test_a_downloaded_file_is_refreshed_until_the_user_changes_it(out):
    fetch_into(out, {"model": "1"}, links={"best": "model"})
    fetch_into(out, {"model": "2", "other": "3"}, links={"best": "other"})
    assert texts_in(out) == {"model": "2", "other": "3", "best": "3"}

    (out / "model").write_text("edited")
    with pytest.raises(ConflictError):
        fetch_into(out, {"model": "2"})


def test_a_reader_that_keeps_a_file_open_sees_it_grow_and_a_second_name_keeps_its_text(out):
    fetch_into(out, {"events": "1", "log": "a"})
    os.link(out / "log", out / "kept")
    with (out / "events").open() as reader:
        assert reader.read() == "1"
        fetch_into(out, {"events": "12", "log": "ab"})
        assert reader.read() == "2"
    assert texts_in(out) == {"events": "12", "log": "ab", "kept": "a"}


def test_a_download_that_fails_leaves_the_earlier_one_whole(out):
    fetch_into(out, {"model": "1"})
    with pytest.raises(OSError):
        fetch_into(out, {"model": "2", "new": "3"}, fails=True)
    assert (os.listdir(out), texts_in(out)) == (["model"], {"model": "1"})
    fetch_into(out, {"model": "2"})


def test_what_was_fetched_from_an_earlier_run_is_set_apart(out):
    fetch_into(out, {"rows": "123", "deep/only-first": "x"})
    fetch_into(out, {"other": "y"}, job="2")
    fetch_into(out, {"rows": "1", "earlier-runs/1/rows": "1234"}, run=2)
    assert sorted(os.listdir(out)) == ["earlier-runs", "other", "rows"]
    assert texts_in(out / "earlier-runs/1") == {"rows": "1234", "deep/only-first": "x"}


def test_nothing_is_written_through_a_link(out, tmp_path):
    (tmp_path / "far").mkdir()
    for files, links in [
        ({"../far/x": "1"}, {}),
        ({f"{tmp_path}/far/x": "1"}, {}),
        ({"l/x": "1"}, {"l": "../far"}),
    ]:
        with pytest.raises(ElastrainError, match="Refused"):
            fetch_into(out, files, links=links)
    fetch_into(out, {}, links={"l": "../far", "f": "../far/f"})
    fetch_into(out, {"l/x": "1", "f": "2"})
    assert (os.listdir(tmp_path / "far"), texts_in(out)) == ([], {"l/x": "1", "f": "2"})
