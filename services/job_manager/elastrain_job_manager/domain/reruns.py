"""What a rerun is given, and what could keep it from ending on the first job's result."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from elastrain.base.input_source import Source, parse_source
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import JobRecord

_NAMED_LIBRARIES = 5
_NUMERIC = re.compile(r"python$|cpu |tensorflow|keras|torch|jax|numpy|scipy|scikit|nvidia|triton")
# The fields that a result depends on, by what a user calls them. The number of workers is not among them.
_DECISIVE = {
    "command": ("shell_command", "argv"),
    "code": ("workdir_digest",),
    "env": ("env",),
    "inputs": ("inputs",),
    "seed": ("seed",),
    "logical_workers": ("logical_workers", "logical_workers_defaulted"),
    "threads": ("threads",),
    "exact": ("exact",),
    "requirements": ("requirements",),
    "image": ("image",),
    "mounts": ("mounts",),
    "python": ("python",),
    "resize": ("resize_mode",),
}


class Place(NamedTuple):
    """A node on which the rerun could start."""

    name: str
    device_types: set[str]
    libraries: Mapping[str, str]


def spec_for_rerun(old: JobRecord, given: JobSpec | None) -> JobSpec:
    """An input that took a sweep's best job takes that same job, and what the old job followed has ended."""
    spec = JobSpec()
    spec.CopyFrom(old.spec if given is None else given)
    if given is None:
        spec.secrets.update(dict.fromkeys(spec.secrets, ""))  # they are sealed, or erased
        del spec.after[:]
    for name, text in list(spec.inputs.items()):
        spec.inputs[name] = _pinned(old, name) if text == old.spec.inputs.get(name) else text
    return spec


def changed_settings(old: JobRecord, new: JobSpec) -> list[str]:
    same = spec_for_rerun(old, None)
    changed = [
        key for key, names in _DECISIVE.items() if any(getattr(same, n) != getattr(new, n) for n in names)
    ]
    sizes = {(each.min_workers, each.max_workers) for each in (same, new)}
    return changed + ["workers"] * (new.resize_mode == JobSpec.RESIZE_MODE_RESTART and len(sizes) > 1)


def device_type_to_keep(old: JobRecord, new: JobSpec, places: Sequence[Place]) -> str:
    types = _types_of(old)
    is_there = len(types) == 1 and any(types[0] in place.device_types for place in places)
    return types[0] if is_there and new.exact and new.gpus else ""


def warnings(
    old: JobRecord,
    new: JobSpec,
    libraries_then: Mapping[str, str],
    places: Sequence[Place],
    requirements: str,
) -> Iterator[str]:
    """`requirements` is the text of that file."""
    if changed := changed_settings(old, new):
        yield f"You have changed its {', '.join(changed)}."
    if not old.spec.exact:
        yield f"Job {old.id} ran with exact: false, which allows kernels whose results vary."
    if old.inexact_since_step is not None:
        yield f"Job {old.id} resumed inexactly at step {old.inexact_since_step}."
    kept = device_type_to_keep(old, new, places)
    offered = sorted({name for place in places for name in place.device_types})
    if (types := _types_of(old)) and old.spec.exact and new.exact and offered and not kept:
        yield f"Job {old.id} ran on {', '.join(types)}, and the rerun can get {', '.join(offered)}."
    if old.started_at and not (libraries_then or old.spec.image):
        yield f"Job {old.id} has no record of its libraries, so they may have changed."
    if new.python and not new.image:
        yield f"The libraries of {new.python} may have changed. Once it starts, `compare` tells."
    changes: dict[str, list[str]] = {}
    for place in places:
        if place.libraries and (not kept or kept in place.device_types):
            changes.setdefault(_changes(libraries_then, place.libraries), []).append(place.name)
    for change, nodes in changes.items():
        if change:
            yield f"On {nodes[0]}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)}, {change}."
    lines = (line.partition("#")[0].strip() for line in requirements.splitlines())
    if loose := [line for line in lines if line[:1].isalnum() and "==" not in line and "@" not in line]:
        yield f"{new.requirements} does not pin {loose[0][:80]}, so another version may be installed."


def _pinned(old: JobRecord, name: str) -> str:
    source, origin = parse_source(old.spec.inputs[name]), old.provenance.get("inputs", {}).get(name)
    if source.kind == "best" and origin:
        return str(Source("job", origin["job_ids"][0], source.path))
    return old.spec.inputs[name]


def _types_of(job: JobRecord) -> list[str]:
    return [job.device_type] if job.device_type else job.provenance.get("device_types", [])


def _changes(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """A library that has been added is one that the job did not use."""
    names = sorted((n for n in then if now.get(n) != then[n]), key=lambda n: (not _NUMERIC.match(n), n))
    said = [f"{name} was {then[name]} and is now {now.get(name, 'gone')}" for name in names]
    more = f", and {len(said) - _NAMED_LIBRARIES} more have changed" if said[_NAMED_LIBRARIES:] else ""
    return ", ".join(said[:_NAMED_LIBRARIES]) + more
