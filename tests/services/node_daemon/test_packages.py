import importlib.metadata
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastrain.base.errors import ElastrainError
from elastrain_node_daemon.launch.inheritance import Inheritance
from elastrain_node_daemon.packages.environments import environment_for
from elastrain_node_daemon.packages.pip_settings import uv_variables
from tests.support.waiting import is_running, wait_for

# A build backend that needs nothing from an index. It notes each build, and waits while `hold` exists.
BACKEND = """
import os, pathlib, shutil, time
def build_wheel(folder, *arguments, **options):
    with open(os.environ["BUILDS"], "a") as builds:
        print(os.getpid(), os.getenv("ELASTRAIN_JOIN_TOKEN"), file=builds)
    while os.path.exists(os.environ["BUILDS"] + ".hold"):
        time.sleep(0.05)
    return pathlib.Path(shutil.copy("built-1-py3-none-any.whl", folder)).name
"""


def wheel(folder, name, version="1", code="", needs=()):
    folder.mkdir(parents=True, exist_ok=True)
    record = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", code or f"__version__ = {version!r}")
        archive.writestr(f"{record}/METADATA", metadata + "".join(f"Requires-Dist: {n}\n" for n in needs))
        archive.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{record}/RECORD", "")


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A working directory, on a node whose only source of packages is a folder that pip is told about."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "mirror").mkdir()
    (tmp_path / "pip.conf").write_text(f"[install]\nno-index = true\nfind-links = {tmp_path / 'mirror'}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def install(work, text=None, should_stop=lambda: False, **variables):
    if text is not None:
        (work / "requirements.txt").write_text(text)
    cache = work.parent / "the cache"
    cache.mkdir(exist_ok=True)
    env = Inheritance(dict(os.environ), ["BUILDS"]).for_installs() | variables
    return environment_for(work / "requirements.txt", cache, should_stop, env, workdir=work)


def evaluate(environment, modules, expression):
    code = f"import {modules}; print({expression})"
    return subprocess.check_output([environment / "bin/python", "-c", code], text=True).strip()


def source_project(work):
    wheel(work / "project", "built")
    (work / "project/backend.py").write_text(BACKEND)
    (work / "project/pyproject.toml").write_text(
        '[project]\nname = "built"\nversion = "1"\n'
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (work / "requirements.txt").write_text("-e ./project\n")


@pytest.mark.slow
def test_packages_lie_on_top_of_the_nodes_and_a_dependency_cannot_replace_the_runtime(work):
    wheel(work.parent / "mirror", "tracker", needs=["protobuf<4", "psutil"])
    wheel(work.parent / "mirror", "protobuf", "3")
    environment = install(work, "tracker\n")

    found = evaluate(
        environment,
        "tracker, psutil, elastrain.v1.job_pb2, importlib.metadata as m",
        "m.version('protobuf'), psutil.__file__",
    )
    assert found == f"{importlib.metadata.version('protobuf')} {sys.modules['psutil'].__file__}"


@pytest.mark.slow
def test_the_file_itself_can_replace_a_package_of_the_node(work):
    wheel(work.parent / "mirror", "numpy", "1.23.5")
    assert evaluate(install(work, "numpy==1.23.5\n"), "numpy", "numpy.__version__") == "1.23.5"


@pytest.mark.slow
def test_included_files_and_local_wheels_are_part_of_the_content(work):
    (work / "more").mkdir()
    (work / "more/other.txt").write_text("-r ../requirements.txt\n./tool-1-py3-none-any.whl\n")
    wheel(work, "tool", code="value = 'old'")
    first = install(work, "-r more/other.txt\n")
    assert install(work, "# a comment\r\n-r more/other.txt\r\n") == first

    wheel(work, "tool", code="value = 'new'")
    assert [evaluate(each, "tool", "tool.value") for each in (first, install(work))] == ["old", "new"]


@pytest.mark.slow
def test_workers_that_start_together_share_one_install_which_sees_no_token(work, monkeypatch):
    monkeypatch.setenv("ELASTRAIN_JOIN_TOKEN", "secret")
    source_project(work)
    with ThreadPoolExecutor() as pool:
        (environment,) = set(pool.map(lambda _: install(work), range(3)))

    assert (work.parent / "builds").read_text().split()[1:] == ["None"]
    assert evaluate(environment, "built", "built.__file__").startswith(str(environment))


@pytest.mark.slow
def test_an_install_that_was_killed_leaves_no_process_and_is_done_again(work):
    source_project(work)
    builds, hold = work.parent / "builds", work.parent / "builds.hold"
    hold.touch()
    with pytest.raises(ElastrainError, match="stopped"):
        install(work, should_stop=lambda: builds.exists() and builds.read_text().endswith("\n"))
    wait_for(lambda: not is_running(int(builds.read_text().split()[0])))

    hold.unlink()
    assert evaluate(install(work), "built", "built.__version__") == "1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("absent==2\n", "absent"),
        ("-r other.txt\n", "no file other.txt"),
        ("a b c\n", "requirements.txt"),
        ("a==${V}\n", "V}, which is not set"),
    ],
)
def test_a_failed_install_gives_the_installers_message_and_keeps_nothing(work, text, message):
    with pytest.raises(ElastrainError, match=f"(?s)could not be installed: .*{message}"):
        install(work, text)
    assert list(work.parent.glob("the cache/*/bin")) == []


@pytest.mark.slow
def test_a_variable_in_the_file_is_part_of_the_content(work):
    for version in "123":
        wheel(work / "more/wheels", "tool", version)
    (work / "more/tools.txt").write_text("-f wheels\n-c pins.txt\ntool\n")
    (work / "more/pins.txt").write_text("tool==${V}  # and not ${UNSET}\n")
    for version in "12":
        environment = install(work, "-r more/tools.txt\n", V=version)
        assert evaluate(environment, "tool", "tool.__version__") == version


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pyproject.toml", "uv.toml"])
def test_a_project_that_demands_another_uv_is_installed_with_its_other_settings(work, name):
    source_project(work)
    wheel(work / "wheels", "tool")
    (work / "project/uv.toml").write_text('required-version = "==0.0.1"\n')
    table = "[tool.uv]\n" if name == "pyproject.toml" else ""
    (work / name).write_text(f'{table}required-version = "==0.0.1"\nfind-links = ["wheels"]\n')
    environment = install(work, "./project\ntool\n", UV_FIND_LINKS="")
    assert evaluate(environment, "built, tool", "tool.__version__") == "1"


def test_a_mirror_that_only_pip_knows_is_handed_to_uv(tmp_path):
    (tmp_path / ".pip").mkdir()
    (tmp_path / ".pip/pip.conf").write_text(
        "[global]\nindex_url = https://mirror.invalid/a%20b\nfind-links =\n  /one\n  /two\n"
    )
    env = {"HOME": str(tmp_path), "PIP_TRUSTED_HOST": "mirror.invalid"}
    expected = {
        "UV_DEFAULT_INDEX": "https://mirror.invalid/a%20b",
        "UV_FIND_LINKS": "/one,/two",
        "UV_INSECURE_HOST": "mirror.invalid",
    }
    assert expected.items() <= uv_variables(env).items()
    assert "UV_DEFAULT_INDEX" not in uv_variables(env | {"UV_INDEX_URL": "https://other.invalid"})
