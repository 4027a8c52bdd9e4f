import pytest

from tests.support.container_lab import container_lab
from tests.support.tools import ROOT, require


@pytest.fixture(scope="module")
def _lab():
    """Its node `local` has Podman and two slots. Its folders `corpora` and `scratch` may be mounted."""
    with container_lab() as lab:
        lab.podman.make_small_image(
            "localhost/small", changes=["ENV=FROM_IMAGE=yes", 'ENTRYPOINT=["false"]', "USER=0"]
        )
        lab.corpora, lab.scratch = lab.folder / "corpora", lab.folder / "scratch"
        for folder in (lab.corpora, lab.scratch):
            folder.mkdir()
            folder.chmod(0o777)
        allowed = [lab.corpora, f"{lab.scratch}:rw", (ROOT / ".tools/pythons").resolve()]
        lab.env |= {"CLOUD_KEY": "hush", "FTP_PROXY": "http://me:hush@127.0.0.1:9"}
        lab.up(
            "--slots=2",
            "--cpus=8",
            "--grace=2s",
            *(f"--allow-mount={x}" for x in allowed),
        )
        lab.alice = lab.new_user()[0]
        yield lab


@pytest.fixture
def lab(_lab, tmp_path):
    _lab.workdir = tmp_path
    yield _lab
    _lab.cancel_everything()
    for name in list(_lab.processes):
        _lab.admin.drain(name)
        _lab.kill(name)
    _lab.admin.undrain("local")
    assert _lab.containers() == []


@pytest.fixture
def docker(lab):
    """The variables with which Docker's own client drives the lab's Podman."""
    require("docker")
    return lab.podman.docker_variables
