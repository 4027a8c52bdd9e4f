"""What Elastrain must know of a job's line for the shell: where its commands are, and how it can fail."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash"}
_CONDITIONS = {"if", "elif", "for", "while", "until", "case", "{", "!", "[", "[[", "test"}
_KEYWORDS = _CONDITIONS | {"then", "else", "fi", "do", "done", "esac", "}", "function"}

# shlex tells neither where a word is nor whether an operator was in quotes.
_TOKEN = re.compile(
    r"""(?P<blank>(?:[ \t]|\\\n)+)
    | (?P<comment>\#[^\n]*)
    | (?P<operator>&&|\|\||\|&|;;|[;|()\n]|&(?!>))
    | (?P<word>(?:\\.|'[^']*'|"(?:\\.|[^"\\])*+"|`[^`]*`|\$\{[^}]*\}
                 |\$\((?:[^()]|\([^()]*+\))*+\)|[<>]&|&>|>\||[^\s;&|()])++|.)
    """,
    re.VERBOSE | re.DOTALL,
)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*\\?['"]?([\w.-]+)""")


@dataclass(frozen=True)
class Command:
    """A run of words as they were typed, and the operator that ends it."""

    words: Sequence[str]
    end: int
    """Where its last word ends in the line."""
    operator: str

    @property
    def program(self) -> str:
        return posixpath.basename(next((word for word in self.words if not re.match(r"\w+=", word)), ""))

    @property
    def is_plain(self) -> bool:
        """Not a part of a condition, a loop or a block."""
        return bool(self.words) and self.words[0] not in _KEYWORDS and self.operator not in ("(", ")", ";;")


def commands_of(line: str) -> list[Command]:
    """Without comments, empty lines, and the bodies of here-documents."""
    commands, words, end = list[Command](), list[str](), 0
    for token in _tokens(line + "\n"):
        if token.lastgroup == "word":
            words.append(token[0])
            end = token.end()
        elif token.lastgroup == "operator":
            follows_an_end = bool(commands) and commands[-1].operator in (")", ";", "&")
            if words or token[0] != "\n" or follows_an_end:
                commands.append(Command(words, end, token[0]))
            words, end = [], token.end()
    return commands


def without_comments(line: str) -> str:
    for token in reversed([token for token in _tokens(line) if token.lastgroup == "comment"]):
        line = line[: token.start()] + line[token.end() :]
    return line


def place_of_line(argv: Sequence[str]) -> int | None:
    """In `bash -lc LINE` and the like, the index of LINE."""
    shell = next((n for n, word in enumerate(argv) if posixpath.basename(word) in _SHELLS), len(argv))
    for n in range(shell + 1, len(argv) - 1):
        if re.fullmatch(r"-[a-z]*c[a-z]*", argv[n]):
            return n + 1
        if not argv[n].startswith("-") and not argv[n - 1].endswith("o"):  # a script, and no `-o pipefail`
            break
    return None


def strict_argv(line: str) -> list[str]:
    """Runs the line so that no failure is passed over which its author has not dealt with."""
    commands = commands_of(line)
    if sum(command.operator == "\n" for command in commands) > 1:
        # `-e` goes on after `a && b` when `a` fails. A command that repeats the status stops it there.
        for end in reversed(list(_ends_of_chains(commands))):
            line = f"{line[:end]}; (exit $?){line[end:]}"
        options = ["-e"]
    else:
        options = []
    if _pipes_a_result(commands):  # not every /bin/sh has pipefail
        return ["bash", "--posix", "-o", "pipefail", *options, "-c", line]
    return ["/bin/sh", *options, "-c", line]


def _pipes_a_result(commands: Sequence[Command]) -> bool:
    """Other pipes are left as they are: `yes | head` and `grep x | wc -l` fail at their start by design."""
    piped = [(a.program, b.program) for a, b in itertools.pairwise(commands) if a.operator == "|"]
    is_result = re.compile(r"python[\d.]*|torchrun|accelerate|.*\.(py|sh)")
    if any(reader == "head" for _, reader in piped):
        return False
    return any(reader == "tee" or is_result.fullmatch(writer) for writer, reader in piped)


def _ends_of_chains(commands: Sequence[Command]) -> Iterator[int]:
    """Of each `a && b` that has a line to itself, and is no condition."""
    chain: list[Command] = []
    for command in commands:
        chain.append(command)
        if command.operator == "\n" and (command.words or chain[-2].operator == ")"):
            is_chain = any(each.operator == "&&" for each in chain)
            if is_chain and not any(_CONDITIONS.intersection(each.words[:1]) for each in chain):
                yield command.end
        if command.operator in ("\n", ";;"):
            chain = []


def _tokens(line: str) -> Iterator[re.Match[str]]:
    at = start_of_row = 0
    while token := _TOKEN.match(line, at):
        yield token
        at = token.end()
        if token[0] == "\n":
            for marker in _HERE_DOCUMENT.findall(line, start_of_row, at):
                last_row = re.compile(rf"^\t*{re.escape(marker)}$\n?", re.MULTILINE).search(line, at)
                at = last_row.end() if last_row else at
            start_of_row = at
