"""Both installs, outside the checkout. The other tests run the full one on the Python of `.venv`."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from elastrain.cli.catalog import COMMANDS
from tests.support.cluster import Cluster
from tests.support.tools import ROOT, python_environment, require

UV = Path(sys.executable).with_name("uv")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, python, what, *flags):
    """Into an environment that has nothing else."""
    run(UV, "venv", "--python", python_environment(python), folder / "venv")
    pins = ["--constraints", ROOT / "requirements.txt"]
    run(UV, "pip", "install", "--python", folder / "venv/bin/python", *pins, *flags, what, cwd=folder)


def wheel_of(project, folder):
    run(UV, "build", "--wheel", "--out-dir", folder, project)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The full install, on the newest Python that it allows."""
    folder = tmp_path_factory.mktemp("installed")
    install(folder, "3.13", wheel_of(ROOT, folder), "--compile-bytecode")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    git = [require("git"), "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for name in ("sdk/python", "cluster", "runtime", "services"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "--no-gpg-sign", "-m", "Everything")
    return f"git+file://{folder}"


def test_the_client_depends_only_on_what_the_full_install_does():
    client, full = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in ("sdk/python", ".")
    )
    assert {*client["dependencies"], *client["optional-dependencies"]["tracing"]} <= set(full["dependencies"])


@pytest.mark.slow
@pytest.mark.parametrize(("python", "source"), [("3.11", "wheel"), ("3.14", "git")])
def test_the_client_alone_is_small_runs_a_job_and_names_what_it_lacks(python, source, git_url, machine):
    folder = machine.folder / "laptop"
    folder.mkdir()
    by_url = f"{git_url}#subdirectory=sdk/python"
    install(
        folder,
        python,
        wheel_of(ROOT / "sdk/python", folder) if source == "wheel" else by_url,
        "--compile-bytecode",
    )
    machine.up("--slots", "1")
    laptop = Cluster(folder)
    laptop.program = folder / "venv/bin/elastrain"
    (laptop.workdir / ".gitignore").write_text("*.big")

    assert "needs the full install" in laptop.cli("run", "--", "true", code=1).stderr
    laptop.cli("login", machine.address, "--token", machine.token("admin"))
    laptop.cli(
        "run",
        "--outputs",
        "out",
        "--",
        "sh",
        "-c",
        "echo hello > a.txt",
        env={"OTEL_TRACES_EXPORTER": "console"},
    )

    assert (laptop.workdir / "out/a.txt").read_text() == "hello\n"
    assert "the client alone" in laptop.cli("doctor").stdout
    for name, command in COMMANDS.items():
        said = laptop.cli(name, "--help", code=0 if command.module else 1)
        assert "Examples:" in said.stdout if command.module else "needs the full install" in said.stderr
    site = next(folder.glob("venv/lib/*/site-packages"))
    assert sum(file.stat().st_size for file in site.rglob("*")) < 100e6
    assert (site / "elastrain/py.typed").exists()
    assert not (site / "numpy").exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_wheel_runs_the_example_outside_the_checkout(installed, machine):
    machine.program = installed / "venv/bin/elastrain"
    shutil.copy(ROOT / "examples/fine_tuning/train.py", machine.workdir)

    result = machine.cli(
        "run", "--workers", "1..4", "--seed", "1", "--", "sh", "-c", "command -v python; python train.py"
    )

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
def test_an_install_from_a_git_url_has_what_the_wheel_has(installed, git_url, tmp_path):
    run(UV, "pip", "install", "--no-deps", "--python", sys.executable, "--target", tmp_path / "site", git_url)

    in_wheel = [
        name for name in zipfile.ZipFile(next(installed.glob("*.whl"))).namelist() if ".dist-info" not in name
    ]
    assert "elastrain_cluster/demo/script/train.py" in in_wheel
    assert [name for name in in_wheel if not (tmp_path / "site" / name).exists()] == []


@pytest.mark.slow
def test_a_cluster_needs_no_tensorflow(machine):
    folder = machine.folder
    (folder / "left-out.txt").write_text("tensorflow\nkeras\n")
    install(folder, "3.11", wheel_of(ROOT, folder), "--excludes", folder / "left-out.txt")
    machine.program = folder / "venv/bin/elastrain"
    machine.up("--slots", "1")

    assert (
        "No module named 'tensorflow'"
        in machine.cli("run", "--command=python -c 'import tensorflow' 2>&1", code=1).stdout
    )
    assert {each["name"]: each["result"] for each in machine.json("doctor")["checks"]}["tensorflow"] == "note"
