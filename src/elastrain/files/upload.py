"""Which files of a working directory go to the cluster."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from elastrain.errors import InvalidInputError
from elastrain.files.listing import Listing, Source, digest_of, list_folder
from elastrain.home import home
from elastrain.text_file import read_text
from elastrain.units import format_size
from elastrain.v1.folder_pb2 import Folder

MAX_UPLOAD_BYTES = 1024**3
MAX_UPLOAD_ENTRIES = 50_000

_IGNORE_FILES = (".gitignore", ".elastrainignore")  # the later one wins, so it can take a file back with `!`
_NEVER_SENT = {".git", ".venv", "__pycache__", ".ipynb_checkpoints", "elastrain-outputs"}


@dataclass(frozen=True)
class Upload:
    root: Path
    listing: Listing
    ignored: list[str]

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.listing.entries)

    def remarks(self) -> list[str]:
        """What was left out, as sentences."""
        remarks = [f"Left out {path}: {why}." for path, why in self.listing.unusable.items()]
        if self.ignored:
            more = f" and {len(self.ignored) - 5} more" if len(self.ignored) > 5 else ""
            names = ", ".join(self.ignored[:5]) + more
            remarks.append(f"Left out as ignored: {names}. A line `!PATH` in .elastrainignore sends one.")
        return remarks

    def blobs(self) -> tuple[str, dict[str, Source]]:
        """The Folder's digest, and the content of it and of each file."""
        folder = Folder(entries=self.listing.entries)
        sources: dict[str, Source] = {}
        for entry in folder.entries:
            if entry.path in self.listing.files:
                try:
                    entry.digest = digest_of(self.root / entry.path)
                except OSError as error:
                    raise InvalidInputError(f"{self.root / entry.path}: {error.strerror}.") from None
                sources[entry.digest] = self.root / entry.path
        content = folder.SerializeToString(deterministic=True)
        return digest_of(content), sources | {digest_of(content): content}


def select_upload(root: Path) -> Upload:
    rules = {"": _rules_in(root)}
    ignored: list[str] = []
    kept: Counter[str] = Counter()
    private = home().resolve()

    def skip(path: str, is_folder: bool) -> bool:
        here = root / path
        if here.name in _NEVER_SENT or (is_folder and (here == private or _is_environment(here))):
            return True
        shown = path + "/" if is_folder else path
        if _is_ignored(shown, rules):
            ignored.append(shown)
            return True
        if is_folder:
            rules[shown] = _rules_in(here)
        kept[path.split("/")[0]] += 1
        if kept.total() > MAX_UPLOAD_ENTRIES:
            raise _too_large(root, f"more than {MAX_UPLOAD_ENTRIES} files", kept.most_common(3))
        return False

    upload = Upload(root, list_folder(root, skip), ignored)
    if upload.size_bytes > MAX_UPLOAD_BYTES:
        sizes: Counter[str] = Counter()
        for entry in upload.listing.entries:
            sizes[entry.path.split("/")[0]] += entry.size_bytes
        largest = [(path, format_size(size)) for path, size in sizes.most_common(3)]
        amount = f"{format_size(upload.size_bytes)}, over the limit of {format_size(MAX_UPLOAD_BYTES)}"
        raise _too_large(root, amount, largest)
    return upload


def _is_environment(folder: Path) -> bool:
    try:
        return (folder / "pyvenv.cfg").exists()
    except OSError:
        return False


def _rules_in(folder: Path) -> GitIgnoreSpec:
    lines = []
    for name in _IGNORE_FILES:
        try:
            if not (folder / name).is_file():
                continue
        except OSError:
            continue
        lines += [line for line in read_text(folder / name, 1024 * 1024).split("\n") if _is_pattern(line)]
    return GitIgnoreSpec.from_lines(lines)


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line in silence."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: str, rules: dict[str, GitIgnoreSpec]) -> bool:
    """As in git, the nearest ignore file that has a word on the path decides."""
    folders = path.rstrip("/").split("/")[:-1]
    for depth in range(len(folders), -1, -1):
        prefix = "".join(name + "/" for name in folders[:depth])
        verdict = rules[prefix].check_file(path.removeprefix(prefix)).include
        if verdict is not None:
            return verdict
    return False


def _too_large(root: Path, amount: str, largest: list[tuple[str, int]] | list[tuple[str, str]]) -> Exception:
    names = ", ".join(f"{path} ({size})" for path, size in largest)
    return InvalidInputError(
        f"{root} holds {amount}. The largest: {names}. Name what the job does not need in .elastrainignore."
    )
