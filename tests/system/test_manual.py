"""The manual's commands, as they are printed. `make lint` builds the site, which checks its links."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from elastrain.cli.app import build_app
from elastrain.cli.catalog import COMMANDS
from elastrain.sdk.job_file import KEYS
from tests.support.tools import ROOT, free_port

TOP_PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]


def blocks_of(page, languages="sh"):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_in_one_shell(machine, script):
    """In a copy of the examples, on loopback and on a free port."""
    port = free_port()
    shutil.copytree(ROOT / "examples", machine.workdir / "examples")
    (machine.workdir / ".venv").symlink_to(Path(sys.executable).parent.parent)
    script = script.replace("elastrain up ", f"elastrain up --port {port} ").replace(":7410", f":{port}")
    cleanup = (
        f"trap 'kill $(jobs -p) 2>/dev/null || true; ELASTRAIN_HOME={machine.home} elastrain down' EXIT\n"
    )
    # Not a pipe, which a background command would hold open.
    with (machine.folder / "said").open("w+") as said:
        env = machine.env | {"PATH": f"{Path(sys.executable).parent}:{machine.env['PATH']}"}
        command = ["bash", "-euo", "pipefail", "-c", cleanup + script.replace("192.0.2.10", "127.0.0.1")]
        code = subprocess.call(command, cwd=machine.workdir, env=env, stdout=said, stderr=said)
    assert code == 0, (machine.folder / "said").read_text()
    return (machine.folder / "said").read_text()


@pytest.mark.slow
def test_the_readme(machine):
    targets, *others = blocks_of("README.md")
    planned = ["make", "--dry-run", *re.findall(r"^make (\w+)", targets, re.MULTILINE)]
    assert re.search("(?s)elastrain demo.*pytest", subprocess.check_output(planned, cwd=ROOT, text=True))
    assert re.search("SHA-256 [0-9a-f]{64}", run_in_one_shell(machine, "".join(others)))


@pytest.mark.slow
def test_a_first_elastic_job(machine):
    script = f"export HOME={machine.folder}\n" + "".join(blocks_of("docs/train/first-job.md"))

    assert "The weights are equal." in run_in_one_shell(machine, script)
    assert (machine.folder / "first-run/digits.keras").exists()


@pytest.mark.slow
def test_a_second_machine_a_user_and_a_restored_backup(machine):
    def on_its_machine(block):
        name = re.match(r"# On (\w+)", block)[1]
        home = machine.home if name == "head" else machine.folder / name
        # Loopback alone would not turn TLS on.
        with_tls = (
            f"export ELASTRAIN_TLS_DIR={home}/cluster/tls" if name == "head" else "unset ELASTRAIN_TLS_DIR"
        )
        homes = f"mkdir -p {home}; export HOME={home} ELASTRAIN_HOME={home}"
        joined = "until elastrain nodes | grep ^second >/dev/null; do sleep 0.1; done\n" * (
            "users add" in block
        )
        return f"cd {machine.workdir}; {homes}; {with_tls}\n{joined}{block}"

    blocks = blocks_of("docs/cluster/start.md") + blocks_of("docs/cluster/back-up.md")
    said = run_in_one_shell(machine, "".join(map(on_its_machine, blocks)))

    assert "https://127.0.0.1:" in said
    assert "The key is **************\n" in said
    assert re.search(r"^second +drain", said, re.MULTILINE)
    assert re.search(r"Restored 1 job(?s:.*)\n1 +hello +alice +succeeded", said)


def test_every_command_in_the_manual_and_in_the_help_has_real_flags():
    pages = [*TOP_PAGES, *(ROOT / "docs").rglob("*.md")]
    text = "".join(block for page in pages for block in blocks_of(page, "sh|console")).replace("\\\n", "")
    lines = re.findall(r"(?:^|\$\(|\| )elastrain ([a-z][^\n)]*)", text, re.MULTILINE)
    assert len(lines) > 50
    commands = typer.main.get_command(build_app(COMMANDS)).commands
    for line in lines + [example for command in COMMANDS.values() for example in command.examples]:
        words = shlex.split(line.partition(" -- ")[0], comments=True)
        command = commands[words[0]]
        command = getattr(command, "commands", {}).get("".join(words[1:2]), command)
        known = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
        assert {word for word in words if word.startswith("-")} <= known, line


def test_the_links_outside_the_site_lead_somewhere():
    links = {
        link for page in TOP_PAGES for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    }
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_every_key_of_a_job_file_is_documented():
    first_cells = re.findall(
        r"^\| (`.*?`) \|", (ROOT / "docs/reference/job-file.md").read_text(), re.MULTILINE
    )
    assert set(KEYS) <= set(re.findall(r"`(\w+)`", " ".join(first_cells)))
