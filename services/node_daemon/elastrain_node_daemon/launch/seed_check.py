"""A job that asks for a seed must not succeed without it. Some Pythons pass by the hook that applies it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from elastrain.base import job_spec, shell_line
from elastrain.v1.job_pb2 import JobSpec
from elastrain_kit.job_folders import WORK, JobFolders

_PYTHON = re.compile(r"python[\d.]*t?")
_LAUNCHERS = {
    "env",
    "exec",
    "time",
    "nice",
    "nohup",
    "timeout",
    "stdbuf",
    "taskset",
    "numactl",
    "do",
    "then",
    "else",
}
_SHELLS = {"sh", "bash", "dash", "zsh", "source", "."}
_MAX_SCRIPT_BYTES = 256 * 1024
_MAX_SCRIPTS = 20


def refusal(spec: JobSpec, folders: JobFolders) -> str:
    """Before it starts, so that no time is spent on a run that cannot count."""
    if any("S" in options for options in _pythons_of(spec, folders)):
        return "It asks for a seed, but `python -S` does not load the hook that applies it. Drop the -S."
    return ""


def verdict(spec: JobSpec, folders: JobFolders) -> str:
    """Once it has ended. The hook leaves a mark for each program that it has seeded."""
    if not any(folders.root.glob("starts-of-*")) and list(_pythons_of(spec, folders)):
        return (
            "It asks for a seed, but its Python never loaded the hook that applies it. A Python other than "
            "the node's needs $PYTHONPATH kept (write PYTHONPATH=src:$PYTHONPATH), and neither -I nor -E. "
            "None finds the hook after `env -i`."
        )
    return ""


def _pythons_of(spec: JobSpec, folders: JobFolders) -> Iterator[str]:
    """For each Python that the command or its shell scripts name, the letters of its options."""
    if not (spec.seed_was_given and job_spec.is_live(spec)):
        return
    pending, scripts = [list(spec.argv)] if spec.argv else _commands_in(spec.shell_command), set[str]()
    while pending:
        words = _from_its_program(pending.pop())
        name = Path(words[0]).name if words else ""
        if _PYTHON.fullmatch(name) or name.endswith(".py"):
            options = _options(words[1:]) if _PYTHON.fullmatch(name) else ""
            if not set(options) & set("Vh"):
                yield options
        elif name in _SHELLS and (line := shell_line.place_of_line(words)):
            pending += _commands_in(words[line])
        elif name in _SHELLS or name.endswith(".sh"):
            script = next((word for word in words[name in _SHELLS :] if not word.startswith("-")), "")
            if script not in scripts and len(scripts) < _MAX_SCRIPTS:
                scripts.add(script)
                pending += _commands_in(_text_of(script, folders))


def _commands_in(line: str) -> list[list[str]]:
    commands = []
    for command in shell_line.commands_of(line):
        try:
            commands.append(shlex.split(" ".join(command.words)))
        except ValueError:
            commands.append(list(command.words))
    return commands


def _from_its_program(words: Sequence[str]) -> Sequence[str]:
    """Less `NAME=value`, and programs such as `nice -n 5` that only start the next."""
    for place, word in enumerate(words):
        if not (Path(word).name in _LAUNCHERS or re.match(r"\w+=|-|\d", word)):
            return words[place:]
    return []


def _options(arguments: Sequence[str]) -> str:
    letters, takes_a_value = "", False
    for word in arguments:
        if takes_a_value:
            takes_a_value = False
        elif word.startswith("--"):
            letters += {"--version": "V", "--help": "h"}.get(word, "")
        elif option := re.fullmatch(r"-([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL):
            letters += option[1]
            if option[2] in ("c", "m"):
                break
            takes_a_value = bool(option[2]) and not option[3]
        else:
            break
    return letters


def _text_of(script: str, folders: JobFolders) -> str:
    try:
        with folders.open(f"{WORK}/{script}") as file:
            return file.read(_MAX_SCRIPT_BYTES).decode(errors="replace")
    except (OSError, ValueError):
        return ""
