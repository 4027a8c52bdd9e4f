"""What differs between jobs: their flags, settings, inputs, code, libraries and devices."""

import re
import shlex
from collections.abc import Mapping, Sequence

from elastrain.base import job_spec, shell_line
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain.v1.history_service_pb2 import Difference
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import JobRecord

MAX_OF_A_KIND = 50

_FLAG = re.compile(r"--?[A-Za-z]")
_SHOWN_APART = ("name", "command", "env", "inputs", "after")
_MAX_VALUE_CHARACTERS = 300

Facts = Mapping[str, str]


def facts_of(job: JobRecord) -> dict[str, Facts]:
    """By kind. Files and libraries are added by the caller, since many jobs share theirs."""
    spec = job.spec
    flags = _flags(spec) | {f"${name}": value for name, value in spec.env.items()}
    for name in spec.parameters:  # a sweep gives each as a flag and as a variable
        if f"--{name}" in flags:
            flags.pop(f"${name.replace('-', '_')}", None)
    inputs = dict(spec.inputs)
    for name, origin in job.provenance.get("inputs", {}).items():
        inputs[name] += f" ({origin['digest'][:8]})"
    settings = {
        key: ", ".join(value) if isinstance(value, list) else str(value)
        for key, value in job_spec.describe(spec).items()
        if key not in _SHOWN_APART and value not in (None, [])
    }
    if job.provenance.get("from_checkpoint"):
        settings["checkpoint"] = f"of job {job.provenance['rerun_of']}"
    if image := job.provenance.get("image"):
        settings["image"] = image["digest"] or image["id"]
    devices = ", ".join(job.provenance.get("device_types", []))
    return {
        "flag": flags,
        "setting": settings,
        "input": inputs,
        "code": {"git commit": commit_of(spec)} if spec.git.commit else {},
        "device": {"type": devices} if devices else {},
    }


def commit_of(spec: JobSpec) -> str:
    return spec.git.commit[:10] + (
        ", with changes" if spec.git.HasField("clean") and not spec.git.clean else ""
    )


def facts_of_files(entries: Sequence[FolderEntry]) -> Facts:
    return {
        each.path: each.digest[:8] or each.link_target for each in entries if each.digest or each.link_target
    }


def differences(kind: str, facts: Mapping[str, Facts]) -> tuple[list[Difference], int]:
    """`facts` are by job id. Returns the first few, and how many more there are."""
    distinct = list({id(each): each for each in facts.values()}.values())
    names = sorted({name for each in distinct[1:] for name, _ in each.items() ^ distinct[0].items()})
    found = [
        Difference(
            kind=kind,
            name=name,
            values={job: each[name][:_MAX_VALUE_CHARACTERS] for job, each in facts.items() if name in each},
        )
        for name in names[:MAX_OF_A_KIND]
    ]
    return found, len(names) - len(found)


def _flags(spec: JobSpec) -> dict[str, str]:
    """`--lr 0.1` and `--lr=0.1` are the same. The other words make up the command."""
    at = shell_line.place_of_line(spec.argv)
    line = spec.shell_command if at is None else spec.argv[at]
    try:
        words = shlex.split(line) if line else list(spec.argv)
    except ValueError:
        return {"command": line}
    flags: dict[str, str] = {}
    others = []
    while words:
        if not _FLAG.match(word := words.pop(0)):
            others.append(word)
            continue
        name, equals, value = word.partition("=")
        if not equals:
            value = words.pop(0) if words and not _FLAG.match(words[0]) else "given"
        flags[name] = f"{flags[name]} {value}" if name in flags else value
    return flags | {"command": " ".join(others)}
