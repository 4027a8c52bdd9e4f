"""What the repository ships: generated code and the wheel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.tools import ROOT, require

UV = Path(sys.executable).with_name("uv")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_stale_generated_code_is_caught(tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    with (tmp_path / "protos/elastrain/v1/folder.proto").open("a") as proto:
        proto.write("message Added {}\n")

    check = [sys.executable, ROOT / "scripts/generate_protos.py", "--check", "--protos", tmp_path / "protos"]
    result = subprocess.run(check, capture_output=True, text=True)

    assert result.returncode == 1
    assert "folder_pb2.py" in result.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment outside the checkout, with the wheel and nothing but its own dependencies."""
    folder = tmp_path_factory.mktemp("installed")
    run(UV, "build", "--wheel", "--out-dir", folder, ROOT)
    run(UV, "venv", "--python", sys.executable, folder / "venv")
    (wheel,) = folder.glob("*.whl")
    pins = ["--constraints", ROOT / "requirements.txt"]
    run(
        UV,
        "pip",
        "install",
        "--compile-bytecode",
        "--python",
        folder / "venv/bin/python",
        *pins,
        wheel,
        cwd=folder,
    )
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_wheel_runs_the_example_outside_the_checkout(installed, machine):
    machine.program = installed / "venv/bin/elastrain"
    shutil.copy(ROOT / "examples/fine_tuning/train.py", machine.workdir)

    result = machine.cli("run", "--workers", "1..4", "--", "sh", "-c", "command -v python; python train.py")

    assert result.stdout.startswith(str(installed))
    assert float(result.stdout.split("Test accuracy:")[1].split()[0]) > 0.9
    assert "SHA-256" in result.stderr
    assert {path.name for path in machine.workdir.glob("elastrain-outputs/*/*")} == {
        "best.weights.h5",
        "digits.keras",
        "elastrain-checkpoint",
    }


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_runs_from_the_wheel(installed, machine):
    machine.program = installed / "venv/bin/elastrain"

    result = machine.json("demo")

    assert len(result["elastic_sha256"]) == 64
    assert result["elastic_sha256"] == result["undisturbed_sha256"]
    assert result["accuracy"] > 0.95
    assert any(resize["to_workers"] < resize["from_workers"] for resize in result["resizes"])
    assert list(machine.home.iterdir()) == []


@pytest.mark.slow
def test_an_install_from_a_git_url_has_what_the_wheel_has(installed, tmp_path):
    git = [
        require("git"),
        "-C",
        tmp_path / "repository",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
    ]
    for name in ("sdk/python", "cluster", "runtime", "services"):
        shutil.copytree(
            ROOT / name, tmp_path / "repository" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "repository")
    run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "--no-gpg-sign", "-m", "Everything")

    run(
        UV,
        "pip",
        "install",
        "--no-deps",
        "--python",
        sys.executable,
        "--target",
        tmp_path / "site",
        f"git+file://{tmp_path}/repository",
    )

    in_wheel = [
        name for name in zipfile.ZipFile(next(installed.glob("*.whl"))).namelist() if ".dist-info" not in name
    ]
    assert "elastrain_cluster/demo/script/train.py" in in_wheel
    assert [name for name in in_wheel if not (tmp_path / "site" / name).exists()] == []
