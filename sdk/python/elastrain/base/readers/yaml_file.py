"""YAML read as the text that was typed, with a line number for every value.

No value is converted: `no`, `3.10` and `010` stay as they are, and each key's reader decides what they mean.
"""

import difflib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import yaml

from elastrain.base.errors import InvalidInputError
from elastrain.base.readers.text_file import read_text
from elastrain.base.units import format_size

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 20
MAX_VALUES = 200_000  # this and the next are counted after aliases are expanded
MAX_EXPANDED_BYTES = 16 * 1024 * 1024

_LONGEST_MESSAGE = 600

T = TypeVar("T")


@dataclass(frozen=True)
class Value:
    """A piece of input and where it came from: `job.yaml:4: workers`, or `--workers`."""

    content: "str | list[Value] | dict[str, Value]"
    place: str

    def error(self, message: str) -> InvalidInputError:
        text, half = f"{self.place}: {message}", _LONGEST_MESSAGE // 2
        return InvalidInputError(
            f"{text[:half]} ... {text[-half:]}" if len(text) > _LONGEST_MESSAGE else text
        )

    def text(self) -> str:
        if not isinstance(self.content, str):
            found = "list" if isinstance(self.content, list) else "mapping"
            raise self.error(f"expected one value, found a {found}. If it is text, put it in quotes.")
        return self.content

    def parse(self, parser: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parser(text)
        except InvalidInputError as error:
            raise self.error(str(error)) from None

    def items(self) -> "list[Value]":
        """A list's items. A single value counts as a list of one."""
        if isinstance(self.content, dict):
            raise self.error("expected a list, found a mapping.")
        if isinstance(self.content, list):
            return self.content
        return [self] if self.content else []

    def mapping(self, known_keys: Collection[str] | None = None) -> "dict[str, Value]":
        """A mapping's values. With `known_keys`, letter case and `-` for `_` are forgiven."""
        if self.content == "":
            return {}
        if not isinstance(self.content, dict):
            raise self.error("expected `key: value` pairs.")
        if known_keys is None:
            return self.content
        values: dict[str, Value] = {}
        for typed, value in self.content.items():
            key = typed.strip().lower().replace("-", "_")
            if key in values:
                raise value.error("this key is given twice.")
            if key not in known_keys:
                close = difflib.get_close_matches(key[:100], list(known_keys), n=1)
                hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(known_keys)}."
                raise value.error(f"unknown key. {hint}")
            values[key] = value
        return values


def read_yaml(path: Path) -> Value:
    text = read_text(path, MAX_BYTES)
    try:
        _require_within_limits(yaml.parse(text, Loader=yaml.CSafeLoader), path)
        documents = [node for node in yaml.compose_all(text, Loader=yaml.CSafeLoader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and can meet its own limit first
            raise _too_deep(path) from None
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "\t" in "".join(text.split("\n")[line - 1 : line]) else ""
        if "\N{NO-BREAK SPACE}" in text:
            hint += " The file has no-break spaces, as from a web page. Replace them with plain ones."
        raise InvalidInputError(f"{path}:{line}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InvalidInputError(f"{path} is not a text file.") from None
    if len(documents) > 1:
        raise InvalidInputError(f"{path} holds {len(documents)} YAML documents. Keep one in each file.")
    return _Converter(path).convert(documents[0], str(path)) if documents else Value("", str(path))


class _Size(NamedTuple):
    values: int
    bytes: int
    levels: int


def _require_within_limits(events: Iterable[yaml.Event], path: Path) -> None:
    """While the file is scanned, so that nothing is built for one that is too large or too deep."""
    values = size = deepest = 0
    anchors: dict[str | None, _Size] = {}
    opened: list[tuple[str | None, _Size]] = []  # each collection's anchor, and the counts before it
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, _Size(values, size, deepest)))
            anchors[event.anchor] = _Size(0, 0, MAX_DEPTH + 1)  # an alias to it from within has no end
            values, deepest = values + 1, len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = _Size(values - before.values, size - before.bytes, deepest - len(opened))
            deepest = max(deepest, before.levels)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = _Size(1, len(event.value.encode()), 0)
            added = anchors.get(event.anchor, _Size(0, 0, 0))
            values, size = values + added.values, size + added.bytes
            deepest = max(deepest, len(opened) + added.levels)
        if deepest > MAX_DEPTH:
            raise _too_deep(path)
        if values > MAX_VALUES or size > MAX_EXPANDED_BYTES:
            limit = f"{MAX_VALUES:,} values" if values > MAX_VALUES else format_size(MAX_EXPANDED_BYTES)
            raise InvalidInputError(f"{path} expands to more than the limit of {limit}.")


def _too_deep(path: Path) -> InvalidInputError:
    return InvalidInputError(f"{path} nests deeper than the limit of {MAX_DEPTH} levels.")


class _Converter:
    def __init__(self, path: Path) -> None:
        self._path = path

    def convert(self, node: yaml.Node, place: str) -> Value:
        if isinstance(node, yaml.SequenceNode):
            return Value([self.convert(item, self._item_place(item, place)) for item in node.value], place)
        if isinstance(node, yaml.MappingNode):
            return Value(self._pairs(node), place)
        return Value(node.value, place)

    def _item_place(self, item: yaml.Node, list_place: str) -> str:
        return list_place if isinstance(item, yaml.ScalarNode) else f"{self._path}:{item.start_mark.line + 1}"

    def _pairs(self, node: yaml.MappingNode) -> dict[str, Value]:
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key, content in node.value:
            line = f"{self._path}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidInputError(f"{line}: a key must be plain text.")
            value = self.convert(content, f"{line}: {key.value}")
            if key.tag == "tag:yaml.org,2002:merge":
                for source in value.content if isinstance(value.content, list) else [value]:
                    merged |= {name: each for name, each in source.mapping().items() if name not in merged}
            elif key.value in own:
                raise value.error("this key is given twice.")
            else:
                own[key.value] = value
        return merged | own
