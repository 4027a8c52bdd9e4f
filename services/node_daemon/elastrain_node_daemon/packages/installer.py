"""Run as a module, with the arguments REQUIREMENTS and CACHE, it prints the name of a folder in CACHE.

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

from elastrain.base.errors import ElastrainError
from elastrain.base.readers.text_file import read_text
from elastrain_node_daemon.packages.requirements_file import MAX_FILE_BYTES, RequirementsFile

# What the training runtime cannot load without, in the versions that it was installed with.
_RUNTIME = ("tensorflow", "keras", "numpy", "protobuf", "grpcio", "h5py", "ml-dtypes")
_PATH_OPTION = re.compile(r"^(-e|--editable|-f|--find-links)[\s=]*|^[\w.\[\], -]+@\s*")
_STAND_IN = "STAND_IN"
_UV_SETTINGS = ("pyproject.toml", "uv.toml")
_REQUIRED_VERSION = re.compile(r"""^[ \t]*(\w+\.)*["']?required-version["']?[ \t]*=.*""", re.MULTILINE)

Installed = dict[str, importlib.metadata.Distribution]


def main(requirements: RequirementsFile, cache: Path) -> None:
    on_node = _on_node()
    folder = cache / _content_key(requirements.lines, on_node)
    with (cache / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                _install(requirements, on_node, folder, lock.fileno())
            except (ElastrainError, OSError):
                shutil.rmtree(folder, ignore_errors=True)
                raise
    print(folder.name)


def _on_node() -> Installed:
    found = reversed(list(importlib.metadata.distributions()))  # the first on the path wins
    return {canonicalize_name(each.name): each for each in found if "Name" in each.metadata}


def _content_key(lines: list[tuple[Path, str]], on_node: Installed) -> str:
    parts = [sys.prefix, sys.version, *sorted(f"{name} {each.version}" for name, each in on_node.items())]
    for folder, line in lines:
        parts.append(line)
        path = re.split(r"\s+--|[;\[#]", _PATH_OPTION.sub("", line))[0].strip("\"' ")
        path = re.sub(r"^file:(//)?", "", path)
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


def _install(requirements: RequirementsFile, on_node: Installed, folder: Path, lock: int) -> None:
    lines = [line for _, line in requirements.lines]
    path, descriptors = requirements.for_uv()
    env = {"UV_INDEX_STRATEGY": "unsafe-best-match", **os.environ}  # several indexes work as under pip
    env["UV_CACHE_DIR"] = str(folder.parent / "downloads")
    env["UV_NO_EDITABLE"] = "1"  # the working directory goes when its job does
    if any(re.match(r"-i|--index-url", line) for line in lines):
        env = {name: value for name, value in env.items() if name not in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")}
    project = _project_for_any_uv(folder.with_suffix(".project"))

    def uv(*arguments: str | Path) -> None:
        # uv holds the lock too, since it can outlive this process.
        command = [find_uv_bin(), "--quiet", "--color=never", "--project", project, *arguments]
        if subprocess.run(command, env=env, stdout=sys.stderr, pass_fds=[lock, *descriptors]).returncode:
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
    uv("pip", "install", *flags, "--requirements", path)
    for mark in list(packages.glob(f"*.dist-info/{_STAND_IN}")):
        shutil.rmtree(mark.parent)
    of_node = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    # Named to come last, so that folders which the job's packages add come before the node's.
    (packages / "~node.pth").write_text(
        "".join(f"import site; site.addsitedir({each!a})\n" for each in of_node)
    )
    _flush(folder)
    (folder / "complete").touch()


def _project_for_any_uv(copy: Path) -> Path:
    """The folder with the job's settings for uv. Its `required-version` is about its author's uv, and not the
    node's, so a copy leaves that out. The rest counts: without its index, a private name would be looked up
    in public."""
    texts = {path: read_text(path, MAX_FILE_BYTES) for path in map(Path, _UV_SETTINGS) if path.is_file()}
    if not any(map(_REQUIRED_VERSION.search, texts.values())):
        return Path.cwd()
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for path in Path().iterdir():
        if path in texts:
            (copy / path).write_text(_REQUIRED_VERSION.sub("", texts[path]), "utf-8")
        else:  # for paths in the settings
            (copy / path).symlink_to(path.absolute())
    return copy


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
        main(RequirementsFile(Path(sys.argv[1])), Path(sys.argv[2]))
    except (ElastrainError, OSError) as error:
        sys.exit(str(error))
