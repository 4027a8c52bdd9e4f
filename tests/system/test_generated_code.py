import shutil
import subprocess
import sys

from tests.support.tools import ROOT


def test_stale_generated_code_is_caught(tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    with (tmp_path / "protos/elastrain/v1/folder.proto").open("a") as proto:
        proto.write("message Added {}\n")

    check = [sys.executable, ROOT / "scripts/generate_protos.py", "--check", "--protos", tmp_path / "protos"]
    result = subprocess.run(check, capture_output=True, text=True)

    assert result.returncode == 1
    assert "folder_pb2.py" in result.stderr
