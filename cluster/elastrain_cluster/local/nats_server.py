"""The NATS server that `up` starts, and starts again whenever it ends."""

import asyncio
import json
import logging
import os
import shutil
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from elastrain.base.home import write_private
from elastrain_cluster.local.lifetime import ends_with_parent
from elastrain_kit.cluster_tokens import new_token

log = logging.getLogger(__name__)

TOKEN_FILE = "token"
_START_SECONDS = 15.0
_WATCH_SECONDS = 1.0


@asynccontextmanager
async def running_nats(folder: Path) -> AsyncIterator[str]:
    """Yields its URL, or "" if there is no server to start."""
    program = shutil.which("nats-server", path=os.pathsep.join([os.getenv("PATH", ""), "/usr/sbin"]))
    if program is None:
        yield ""
        return
    token = new_token()
    write_private(folder / TOKEN_FILE, f"{token}\n")
    server = _start(program, folder, "127.0.0.1:-1", token)

    async def keep_running(address: str) -> None:
        """At the same address, since its clients come back there by themselves."""
        nonlocal server
        pause = _WATCH_SECONDS
        while True:
            await asyncio.sleep(pause)
            if server.poll() is None:
                pause = _WATCH_SECONDS
                continue
            log.warning("nats-server ended (see %s), and is started again.", folder / "nats.log")
            pause = min(2 * pause, 30.0)
            try:
                server = _start(program, folder, address, token)
            except OSError as error:
                log.warning("nats-server cannot be started: %s.", error.strerror)

    try:
        if address := await _address_of(server, folder):
            keeping = asyncio.create_task(keep_running(address))
            try:
                yield f"nats://{token}@{address}"
            finally:
                keeping.cancel()
        else:
            log.warning(
                "nats-server did not start (see %s), so events stay in this process.", folder / "nats.log"
            )
            yield ""
    finally:
        server.terminate()
        server.wait()


def _start(program: str, folder: Path, address: str, token: str) -> "subprocess.Popen[bytes]":
    settings = {
        "listen": address,
        "ports_file_dir": str(folder),
        "authorization": {"token": token},
        "jetstream": {"store_dir": str(folder)},
    }
    write_private(folder / "nats.conf", json.dumps(settings, indent=1, ensure_ascii=False))
    for stale in folder.glob("*.ports"):
        stale.unlink()
    with (folder / "nats.log").open("a") as output:
        return subprocess.Popen(
            [program, "-c", str(folder / "nats.conf")],
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=ends_with_parent(),
        )


async def _address_of(server: "subprocess.Popen[bytes]", folder: Path) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        for ports in folder.glob(f"*_{server.pid}.ports"):
            if (content := ports.read_text()).endswith("}"):
                return str(json.loads(content)["nats"][0]).removeprefix("nats://")
        await asyncio.sleep(0.01)
    return ""
