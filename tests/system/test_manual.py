"""The commands of the README and of the tutorial, as they are printed, and the manual's links."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elastrain.sdk.job_file import KEYS
from tests.support.tools import ROOT, free_port


def blocks_of(page):
    return re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_in_one_shell(machine, script):
    """In a copy of the examples, on loopback and on a free port."""
    port = free_port()
    shutil.copytree(ROOT / "examples", machine.workdir / "examples")
    (machine.workdir / ".venv").symlink_to(Path(sys.executable).parent.parent)
    script = script.replace("elastrain up ", f"elastrain up --port {port} ").replace(":7410", f":{port}")
    cleanup = (
        f"trap 'kill $(jobs -p) 2>/dev/null || true; ELASTRAIN_HOME={machine.home} elastrain down' EXIT\n"
    )
    with (machine.folder / "said").open(
        "w+"
    ) as said:  # not a pipe, which a background command would hold open
        env = machine.env | {"PATH": f"{Path(sys.executable).parent}:{machine.env['PATH']}"}
        command = ["bash", "-euo", "pipefail", "-c", cleanup + script.replace("192.0.2.10", "127.0.0.1")]
        code = subprocess.call(command, cwd=machine.workdir, env=env, stdout=said, stderr=said)
    assert code == 0, (machine.folder / "said").read_text()
    return (machine.folder / "said").read_text()


@pytest.mark.slow
def test_the_readme(machine):
    demo, *others = blocks_of("README.md")
    assert "elastrain demo" in subprocess.check_output(
        ["make", "--dry-run", demo.split()[1]], cwd=ROOT, text=True
    )
    assert re.search("SHA-256 [0-9a-f]{64}", run_in_one_shell(machine, "".join(others)))


@pytest.mark.slow
def test_the_tutorial(machine):
    def on_its_machine(block):
        name = re.match(r"# On (\w+)", block)[1]
        home = machine.home if name == "head" else machine.folder / name
        # Loopback alone would not turn TLS on.
        with_tls = (
            f"export ELASTRAIN_TLS_DIR={home}/cluster/tls" if name == "head" else "unset ELASTRAIN_TLS_DIR"
        )
        homes = f"mkdir -p {home}; export HOME={home} ELASTRAIN_HOME={home}"
        return f"cd {machine.workdir}; {homes}; {with_tls}\n{block}"

    said = run_in_one_shell(machine, "".join(map(on_its_machine, blocks_of("docs/tutorial.md"))))

    assert "https://127.0.0.1:" in said
    assert (machine.folder / "Alice/first-run/digits.keras").exists()
    assert "The key is **************\n" in said
    assert re.search(r"ID +lr +val_accuracy .*\n\d+ +0\.01 +0\.[89].*\n\d+ +0\.0001 ", said)
    assert re.search(r"^second +drain", said, re.MULTILINE)


def test_every_link_of_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = {
        (page, link) for page in pages for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    }
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
    assert {(page.parent / link).resolve() for page, link in links} >= {page.resolve() for page in pages[1:]}


def test_every_key_of_a_job_file_is_documented():
    assert set(KEYS) <= set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/jobs.md").read_text(), re.MULTILINE))
