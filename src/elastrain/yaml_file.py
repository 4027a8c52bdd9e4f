"""YAML read as the text that was typed, with a line number for every value.

No value is converted: `no`, `3.10` and `010` stay as they are, and each key's reader decides what they mean.
"""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml

from elastrain.errors import InvalidInputError
from elastrain.text_file import read_text

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 20
MAX_VALUES = 200_000  # counted after aliases are expanded

T = TypeVar("T")


@dataclass(frozen=True)
class Value:
    """A piece of input and where it came from: `job.yaml:4: workers`, or `--workers`."""

    content: "str | list[Value] | dict[str, Value]"
    place: str

    def error(self, message: str) -> InvalidInputError:
        return InvalidInputError(f"{self.place}: {message}")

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
                close = difflib.get_close_matches(key, list(known_keys), n=1)
                hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(known_keys)}."
                raise value.error(f"unknown key. {hint}")
            values[key] = value
        return values


def read_yaml(path: Path) -> Value:
    text = read_text(path, MAX_BYTES)
    try:
        documents = [node for node in yaml.compose_all(text, Loader=yaml.SafeLoader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}" in text:
            hint += " The file has no-break spaces, as from a web page. Replace them with plain ones."
        raise InvalidInputError(f"{path}:{line}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InvalidInputError(f"{path} is not a text file.") from None
    except RecursionError:
        raise InvalidInputError(f"{path} nests deeper than the limit of {MAX_DEPTH} levels.") from None
    if len(documents) > 1:
        raise InvalidInputError(f"{path} holds {len(documents)} YAML documents. Keep one in each file.")
    return _Converter(path).convert(documents[0], str(path), 0) if documents else Value("", str(path))


class _Converter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0

    def convert(self, node: yaml.Node, place: str, depth: int) -> Value:
        self._values += 1
        if depth > MAX_DEPTH:
            raise InvalidInputError(f"{self._path} nests deeper than the limit of {MAX_DEPTH} levels.")
        if self._values > MAX_VALUES:
            raise InvalidInputError(f"{self._path} expands to more than the limit of {MAX_VALUES} values.")
        if isinstance(node, yaml.SequenceNode):
            items = [self.convert(item, self._item_place(item, place), depth + 1) for item in node.value]
            return Value(items, place)
        if isinstance(node, yaml.MappingNode):
            return Value(self._pairs(node, depth), place)
        return Value(node.value, place)

    def _item_place(self, item: yaml.Node, list_place: str) -> str:
        return list_place if isinstance(item, yaml.ScalarNode) else f"{self._path}:{item.start_mark.line + 1}"

    def _pairs(self, node: yaml.MappingNode, depth: int) -> dict[str, Value]:
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key, content in node.value:
            line = f"{self._path}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidInputError(f"{line}: a key must be plain text.")
            value = self.convert(content, f"{line}: {key.value}", depth + 1)
            if key.tag == "tag:yaml.org,2002:merge":
                for source in value.content if isinstance(value.content, list) else [value]:
                    merged = source.mapping() | merged
            elif key.value in own:
                raise value.error("this key is given twice.")
            else:
                own[key.value] = value
        return merged | own
