import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastrain_node_daemon.files.log_reader import CHUNK_BYTES, LogReader


def drain(reader, offset, is_complete):
    sent = b""
    while data := reader.read(offset + len(sent), is_complete=is_complete)[1]:
        sent += data
    return sent


@given(st.lists(st.sampled_from([b"hun", b"ter2", b"hunter2", b"h", b"\n", b"\x80"]), max_size=8))
def test_a_secret_is_masked_however_its_writes_are_cut(tmp_path_factory, writes):
    path = tmp_path_factory.mktemp("log") / "log"
    reader, sent = LogReader(path, ["hunter2"]), b""
    for data in writes:
        with path.open("ab") as file:
            file.write(data)
        sent += drain(reader, len(sent), False)
    assert sent + drain(reader, len(sent), True) == b"".join(writes).replace(b"hunter2", b"*******")


def test_a_secret_across_two_chunks_is_masked(tmp_path):
    (tmp_path / "log").write_bytes(b"." * (CHUNK_BYTES - 3) + b"hunter2.")
    assert drain(LogReader(tmp_path / "log", ["hunter2"]), 0, True).strip(b".") == b"*******"


@pytest.mark.parametrize("show", [str, repr, json.dumps, lambda text: repr(text.encode()), str.splitlines])
def test_each_line_of_a_secret_is_masked_however_it_is_quoted(tmp_path, show):
    secret = '{\r\n  "key": "alpha\\bravo",\n  "it\'s": "chärlie"\n}'
    (tmp_path / "log").write_text(str({"config": show(secret)} if show is str else show(secret)))

    shown = drain(LogReader(tmp_path / "log", [secret]), 0, True)

    assert b"*" in shown
    assert not any(word in shown for word in (b"alpha", b"bravo", b"rlie"))


def test_all_of_a_long_backlog_is_sent_and_then_freed(tmp_path):
    (path := tmp_path / "log").write_bytes(b"x" * 70 * CHUNK_BYTES)
    reader = LogReader(path, [], 1024**4)
    chunks = (reader.read(start, is_complete=True) for start in range(0, 70 * CHUNK_BYTES, CHUNK_BYTES))
    assert [(start, data.count(b"x")) for start, data in chunks] == [
        (start, CHUNK_BYTES) for start in range(0, 70 * CHUNK_BYTES, CHUNK_BYTES)
    ]
    assert os.stat(path).st_blocks * 512 < 20 * CHUNK_BYTES


def test_a_reader_past_its_limit_skips_ahead_and_frees_the_disk(tmp_path):
    (path := tmp_path / "log").write_bytes(b"x" * 100 * CHUNK_BYTES)
    start, data = LogReader(path, [], 56 * CHUNK_BYTES).read(8 * CHUNK_BYTES, is_complete=False)
    assert (start, set(data)) == (44 * CHUNK_BYTES, set(b"x"))
    assert os.stat(path).st_blocks * 512 < 70 * CHUNK_BYTES
