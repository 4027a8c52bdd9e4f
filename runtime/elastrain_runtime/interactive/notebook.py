"""A notebook job's process: `python -I notebook.py KERNEL_PYTHON`.

Jobs share their node's network, so JupyterLab and its kernels are reached by no port. They use sockets in the
job's folder, and the job manager decides who gets in.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # an image has no Elastrain
    sys.path.append(str(Path(__file__).parents[2]))

from elastrain_runtime.interactive import frames, surroundings

_LOOK_MILLISECONDS = 500
_HAS_A_KERNEL = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('ipykernel'))"


def main(kernel_python: str) -> None:
    surroundings.make_at_home()
    # A socket's real path may be too long. This one is short, and as private as the process.
    folder = Path(f"/proc/{os.getpid()}/fd/{os.open(surroundings.worker_folder(), os.O_RDONLY)}")
    _offer_kernel(kernel_python, Path(surroundings.worker_folder(), "jupyter"))
    os.environ["JUPYTER_RUNTIME_DIR"] = str(folder / "jupyter")
    from jupyterlab.labapp import LabApp

    settings = {
        "ServerApp.sock": folder / frames.NOTEBOOK_SOCKET,
        "ServerApp.base_url": os.environ.pop("ELASTRAIN_NOTEBOOK_PATH"),
        "ServerApp.root_dir": os.getcwd(),
        "ServerApp.open_browser": False,
        "ServerApp.allow_root": True,
        "ServerApp.allow_remote_access": True,
        "ServerApp.allow_origin": "*",
        "ServerApp.disable_check_xsrf": True,
        "ServerApp.log_level": "ERROR",  # it would warn that it has no token
        "IdentityProvider.token": "",
        "PasswordIdentityProvider.hashed_password": "",
        "KernelManager.transport": "ipc",
        "FileContentsManager.delete_to_trash": False,
        "LanguageServerManager.autodetect": False,  # it would run npm at each start
        "LabApp.news_url": None,
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
    }
    server = LabApp.initialize_server(argv=[f"--{name}={value}" for name, value in settings.items()])
    _report_activity(server)
    print("JupyterLab has started.", flush=True)
    server.start()


def _offer_kernel(name: str, folder: Path) -> None:
    """The server is the node's, and the kernel has the job's Python, with its packages and their widgets."""
    if (python := shutil.which(name)) is None:
        sys.exit(f"elastrain: python: {name} is not on this node, or is in a folder that the node hides.")
    is_the_nodes = Path(python).parent == Path(sys.executable).parent
    if not is_the_nodes and subprocess.run([python, "-c", _HAS_A_KERNEL]).returncode:
        sys.exit(
            f"elastrain: a notebook needs ipykernel. Install it with `{python} -m pip install ipykernel`."
        )
    kernel = {
        "argv": [python, "-Xfrozen_modules=off", "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Python 3",
        "language": "python",
    }
    (folder / "kernels/python3").mkdir(parents=True, exist_ok=True)
    (folder / "kernels/python3/kernel.json").write_text(json.dumps(kernel))
    places = [str(folder), os.getenv("JUPYTER_PATH"), str(Path(python).parent.parent / "share/jupyter")]
    os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, places))


def _report_activity(server: Any) -> None:
    """A cell that runs counts, even if it only waits. A tab that is merely open does not."""
    from tornado import ioloop, web

    latest = None

    def look() -> None:
        nonlocal latest
        kernels = server.kernel_manager.list_kernels()
        is_busy = any(kernel["execution_state"] == "busy" for kernel in kernels)
        times = [
            server.web_app.settings.get("terminal_last_activity"),
            *(k["last_activity"] for k in kernels),
        ]
        if is_busy or times != latest:
            latest = times
            surroundings.note_activity()

    class Keep(web.RequestHandler):
        def check_xsrf_cookie(self) -> None:
            pass

        def post(self) -> None:
            surroundings.note_activity()

    server.web_app.add_handlers(".*", [(f"{server.base_url}elastrain/keep", Keep)])
    ioloop.PeriodicCallback(look, _LOOK_MILLISECONDS).start()


if __name__ == "__main__":
    main(sys.argv[1])
