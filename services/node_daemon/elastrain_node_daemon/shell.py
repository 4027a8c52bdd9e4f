"""From a job's command to the program that runs it. A script ends at its first failing line."""

import re
from collections.abc import Iterator

from elastrain.v1.job_pb2 import JobSpec

_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
      | (?P<blank>[ \t]+|\\\n)
      | <<-?[ \t]*\\?(?P<quote>['"]?)(?P<document>[^\s'";&|<>()]+)(?P=quote)
      | &&|\|\||[<>]&|[\n;&|()<>]
      | (?:\$\(\(.*?\)\)|\$\{[^}]*\}|\\.|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|[^\s;&|()<>'"`\\])+""",
    re.VERBOSE | re.DOTALL,
)
_CONTINUES = ("&&", "||", "|")
_OPENS_A_BLOCK = {"if", "elif", "while", "until", "for", "case", "{"}


def argv_of(spec: JobSpec) -> list[str]:
    if spec.argv:
        return list(spec.argv)
    if "\n" not in spec.shell_command.strip():
        return ["/bin/sh", "-c", spec.shell_command]
    return ["/bin/sh", "-ec", _with_chains_checked(spec.shell_command)]


def lines_of(script: str) -> Iterator[tuple[list[str], int]]:
    """Each line's words and operators as they are written, and the position at which they end."""
    words: list[str] = []
    documents: list[str] = []
    position = end = 0
    while token := _TOKEN.match(script, position):
        position = token.end()
        if token[0] == "\n":
            for mark in documents:
                last_line = re.compile(rf"^\t*{re.escape(mark)}$", re.MULTILINE).search(script, position)
                position = last_line.end() + 1 if last_line else len(script)
            documents = []
            if words and words[-1] not in _CONTINUES:
                yield words, end
                words = []
        elif not (token["comment"] or token["blank"]):
            words.append(token[0])
            end = position
            if token["document"]:
                documents.append(token["document"])
    if words and position >= len(script):
        yield words, end


def _with_chains_checked(script: str) -> str:
    """`sh -e` goes on after `a && b` when `a` fails. A command that repeats the status stops it there."""
    pieces, start = [], 0
    for words, end in lines_of(script):
        is_a_condition = words[0] in ("[", "test")  # `[ -f x ] && rm x` has not failed if there is no x
        is_whole = words[-1] not in (";", "&", "(", *_CONTINUES) and not _OPENS_A_BLOCK.intersection(words)
        if "&&" in words and is_whole and not is_a_condition:
            pieces += [script[start:end], "; (exit $?)"]
            start = end
    return "".join([*pieces, script[start:]])
