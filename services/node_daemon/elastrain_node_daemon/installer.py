"""`python -m elastrain_node_daemon.installer REQUIREMENTS CACHE`: prints the name of a folder in CACHE.

That folder is a virtual environment which holds only what the node's own environment lacks, and finds the
rest there. It is made once for each content, under a lock, and counts only once it is marked complete.
"""

import fcntl
import hashlib
import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from elastrain.errors import ElastrainError
from elastrain.text_file import read_text

MAX_FILE_BYTES = 1024 * 1024
MAX_FILES = 100

# What the training runtime cannot load without, in the versions that it was installed with.
_RUNTIME = ("tensorflow", "keras", "numpy", "protobuf", "grpcio", "h5py", "ml-dtypes", "xoscar")
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_PATH_OPTION = re.compile(r"^(-e|--editable|-f|--find-links)[\s=]*|^[\w.\[\], -]+@\s*")
_STAND_IN = "STAND_IN"

Installed = dict[str, importlib.metadata.Distribution]


def main(requirements: Path, cache: Path) -> None:
    lines = list(_lines(requirements, set()))
    on_node = _on_node()
    folder = cache / _content_key(lines, on_node)
    with (cache / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                _install(requirements, [line for _, line in lines], on_node, folder, lock.fileno())
            except (ElastrainError, OSError):
                shutil.rmtree(folder, ignore_errors=True)
                raise
    print(folder.name)


def _on_node() -> Installed:
    found = reversed(list(importlib.metadata.distributions()))  # the first on the path wins
    return {canonicalize_name(each.name): each for each in found if "Name" in each.metadata}


def _lines(path: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    """Each line with its file's folder, less comments, and followed by the lines that it includes."""
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    if len(seen) > MAX_FILES:
        raise ElastrainError(f"It includes more than the limit of {MAX_FILES} files.")
    if not path.is_file():
        raise ElastrainError(f"There is no file {os.path.relpath(path)} in the working directory.")
    for line in read_text(path, MAX_FILE_BYTES).replace("\\\n", "").split("\n"):
        if line := re.sub(r"(^|\s)#.*", "", line).strip():
            yield path.parent, line
        if (include := _INCLUDE.fullmatch(os.path.expandvars(line))) and "://" not in line:
            yield from _lines(path.parent / include[2].strip("\"'"), seen)


def _content_key(lines: list[tuple[Path, str]], on_node: Installed) -> str:
    parts = [sys.prefix, sys.version, *sorted(f"{name} {each.version}" for name, each in on_node.items())]
    for folder, line in lines:
        parts.append(line)
        path = re.split(r"\s+--|[;\[#]", _PATH_OPTION.sub("", line))[0].strip("\"' ")
        path = re.sub(r"^file:(//)?", "", os.path.expandvars(path))
        is_package_name = re.fullmatch(r"[\w-]+", line)
        if path and not is_package_name:
            parts += [part for base in sorted({Path.cwd(), folder}) for part in _fingerprints(base / path)]
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:32]


def _fingerprints(path: Path) -> Iterator[str]:
    """Of a wheel or a folder that a line names. Outside the working directory, its date must do."""
    if not os.path.exists(path):
        return
    if not path.resolve().is_relative_to(Path.cwd()):
        yield str(path.stat().st_mtime_ns)
        return
    for each in sorted([path, *path.rglob("*")]):
        if each.is_file():
            with each.open("rb") as file:
                yield f"{each.relative_to(path)} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _install(requirements: Path, lines: list[str], on_node: Installed, folder: Path, lock: int) -> None:
    env = {"UV_INDEX_STRATEGY": "unsafe-best-match", **os.environ}  # several indexes work as under pip
    env["UV_CACHE_DIR"] = str(folder.parent / "downloads")
    env["UV_NO_EDITABLE"] = "1"  # the working directory goes when its job does
    if any(re.match(r"-i|--index-url", line) for line in lines):
        env = {name: value for name, value in env.items() if name not in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")}

    def uv(*arguments: str | Path) -> None:
        # uv holds the lock too, since it can outlive this process.
        command = [find_uv_bin(), "--quiet", "--color=never", *arguments]
        if subprocess.run(command, env=env, stdout=sys.stderr, pass_fds=[lock]).returncode:
            raise ElastrainError("")

    uv("venv", "--no-project", "--python", sys.executable, folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    _add_stand_ins(on_node, packages)
    (folder / "kept.txt").write_text("".join(f"{pin}\n" for pin in _kept_versions(lines, on_node)))
    flags: list[str | Path] = ["--python", folder / "bin/python", "--compile-bytecode"]
    if (folder / "kept.txt").stat().st_size:
        env["UV_OVERRIDE"] = (folder / "kept.txt").as_uri()  # a path would be split at its spaces
    if env.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on"):
        flags.append("--no-index")
    uv("pip", "install", *flags, "--requirements", os.path.join(".", os.path.relpath(requirements)))
    for mark in list(packages.glob(f"*.dist-info/{_STAND_IN}")):
        shutil.rmtree(mark.parent)
    of_node = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    # Named to come last, so that folders which the job's packages add come before the node's.
    (packages / "~node.pth").write_text(
        "".join(f"import site; site.addsitedir({each!a})\n" for each in of_node)
    )
    _flush(folder)
    (folder / "complete").touch()


def _add_stand_ins(on_node: Installed, packages: Path) -> None:
    """Records without files: uv takes the node's packages for installed, and keeps those that suit."""
    for name, each in on_node.items():
        record = packages / f"{name.replace('-', '_')}-{each.version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(
            each.read_text("METADATA") or each.read_text("PKG-INFO") or "", "utf-8"
        )
        (record / _STAND_IN).touch()
        files = ("METADATA", "RECORD", _STAND_IN)
        (record / "RECORD").write_text("".join(f"{record.name}/{file},,\n" for file in files))


def _kept_versions(lines: list[str], on_node: Installed) -> list[str]:
    """A dependency cannot replace a part of the runtime. The file itself can, and then none is kept."""
    kept = {name: on_node[name].version for name in _RUNTIME if name in on_node}
    for line in lines:
        try:
            asked = Requirement(re.split(r"\s+--", line)[0])
        except InvalidRequirement:
            if canonicalize_name(Path(line).name.split("-")[0]) in kept:  # a wheel's path
                return []
            continue
        name = canonicalize_name(asked.name)
        if name in kept and (asked.marker is None or asked.marker.evaluate()):
            if asked.url or not asked.specifier.contains(kept[name], prereleases=True):
                return []
            if asked.extras:  # an override would drop them
                del kept[name]
    return [f"{name}=={version}" for name, version in kept.items()]


def _flush(folder: Path) -> None:
    """So that a power cut cannot leave the mark without the files."""
    for path in folder.rglob("*"):
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]))
    except (ElastrainError, OSError) as error:
        sys.exit(str(error))
