"""Notes which files the script writes and which folders it makes, from the moment that this is imported.

It needs only the standard library, so that the hook can load it before the script begins.
"""

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_PATHS = 200_000

files: dict[str, bool] = {}
"""With whether the script has written it from the start. To any other file, other jobs may be adding too."""
folders: dict[str, bool] = {}

_NOT_RESULTS = ("/proc/", "/sys/", "/dev/")


def note_file(path: object, is_replaced: bool = True) -> None:
    _note(path, files, is_replaced)


def note_folder(path: object) -> None:
    """Before it is made."""
    if isinstance(path, str | bytes | os.PathLike) and not os.path.lexists(path):
        _note(path, folders, True)


def watch_h5py(module: "Any") -> None:
    module.make_fid = _noting(
        module.make_fid, lambda name, mode, *_: note_file(None if mode == "r" else name, mode[0] in "wx")
    )


def watch_gfile(module: "Any") -> None:
    """The functions of TensorFlow's own that its `gfile` calls."""
    native = module._pywrap_file_io
    native.WritableFile = _noting(native.WritableFile, lambda name, mode, *_: note_file(name, b"w" in mode))
    native.RecursivelyCreateDir = _noting(native.RecursivelyCreateDir, lambda name, *_: note_folder(name))
    native.CreateDir = _noting(native.CreateDir, lambda name, *_: note_folder(name))
    native.RenameFile = _noting(native.RenameFile, lambda old, new, *_: note_file(new))


def _noting(function: "Any", note: "Any") -> "Any":
    def noted(*arguments: object, **options: object) -> object:
        note(*arguments)
        return function(*arguments, **options)

    return noted


def _note(path: object, noted: dict[str, bool], is_replaced: bool) -> None:
    if isinstance(path, str | bytes | os.PathLike) and len(noted) < MAX_PATHS:
        with contextlib.suppress(OSError):  # the working directory has been deleted
            name = os.path.abspath(os.fsdecode(path))
            if not (name.startswith(_NOT_RESULTS) or "/__pycache__" in name):
                noted[name] = is_replaced or noted.get(name, False)


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open":
        if isinstance(arguments[2], int) and arguments[2] & os.O_ACCMODE:
            note_file(arguments[0], bool(arguments[2] & (os.O_TRUNC | os.O_EXCL)))
    elif event == "os.mkdir":
        note_folder(arguments[0])
    elif event == "os.rename":
        _note_rename(arguments[0], arguments[1])


def _note_rename(old: object, new: object) -> None:
    if isinstance(old, str | os.PathLike) and isinstance(new, str | os.PathLike) and os.path.isdir(old):
        prefix = os.path.join(os.path.abspath(old), "")
        for path in [each for each in files.copy() if each.startswith(prefix)]:
            note_file(os.path.join(new, path.removeprefix(prefix)))
    else:
        note_file(new)


sys.addaudithook(_audit)
