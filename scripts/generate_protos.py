"""Generate sdk/python/elastrain/v1 from protos/, or with --check fail if it is stale."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("elastrain/v1")


def generate(protos: Path) -> dict[str, bytes]:
    sources = sorted((protos / PACKAGE).glob("*.proto"))
    services = [source for source in sources if "\nservice " in source.read_text()]
    plugins_first = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as out:
        for files, flags in [
            (sources, [f"--python_out={out}", f"--mypy_out=quiet:{out}"]),
            (services, [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"]),
        ]:
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}"]
            subprocess.run([*protoc, *flags, *map(str, files)], check=True, env=plugins_first)
        return {path.name: path.read_bytes() for path in (Path(out) / PACKAGE).iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--protos", type=Path, default=ROOT / "protos")
    args = parser.parse_args()

    folder = ROOT / "sdk/python" / PACKAGE
    wanted = generate(args.protos)
    present = {path.name: path.read_bytes() for path in folder.glob("*_pb2*.py*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if args.check and stale:
        sys.exit(f"Generated code is stale: {', '.join(stale)}. Run `make protos`.")
    for name in stale:
        if name in wanted:
            (folder / name).write_bytes(wanted[name])
        else:
            (folder / name).unlink()


if __name__ == "__main__":
    main()
