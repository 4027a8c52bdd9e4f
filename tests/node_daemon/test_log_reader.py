import os

from hypothesis import given
from hypothesis import strategies as st

from elastrain_node_daemon.log_reader import CHUNK_BYTES, LogReader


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


def test_a_reader_far_behind_skips_ahead_and_frees_the_disk(tmp_path):
    (path := tmp_path / "log").write_bytes(b"x" * 100 * CHUNK_BYTES)
    start, data = LogReader(path, [], 56 * CHUNK_BYTES).read(8 * CHUNK_BYTES, is_complete=False)
    assert (start, set(data)) == (44 * CHUNK_BYTES, set(b"x"))
    assert os.stat(path).st_blocks * 512 < 70 * CHUNK_BYTES
