"""The names of container images, by the grammar that Docker and Podman share."""

import re

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = re.compile(
    rf"(?P<repository>(?:{_LABEL}(?:\.{_LABEL})*(?::\d{{1,5}})?/)?{_WORD}(?:/{_WORD})*)"
    r"(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
MAX_CHARACTERS = 450


def is_valid(name: str) -> bool:
    """Podman's `dir:/PATH` and the like are not, since they would read the node's files."""
    return len(name) <= MAX_CHARACTERS and bool(_NAME.fullmatch(name))


def in_full(name: str) -> str:
    """With the registry that Docker would take, so that a name means the same under both engines."""
    first, slash, rest = name.partition("/")
    if not (slash and (first == "localhost" or re.search("[.:A-Z]", first))):
        first, rest = "docker.io", name
    return f"{first}/library/{rest}" if first == "docker.io" and "/" not in rest else f"{first}/{rest}"


def repository_of(name: str) -> str:
    match = _NAME.fullmatch(in_full(name))
    return match["repository"] if match else ""
