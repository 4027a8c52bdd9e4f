"""An added worker. It runs nothing of the script: the chief sends it the step, and the recipe of the data."""

import contextlib
import os
import pkgutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from elastrain_runtime.core.collectives.choice import Collectives, NcclOffer
from elastrain_runtime.core.errors import Declined, LinkLost, cause_of
from elastrain_runtime.core.link import Header
from elastrain_runtime.core.member import Member
from elastrain_runtime.core.node import Node, Replaced, Settings, patiently
from elastrain_runtime.core.rendezvous import network_of, silence_seconds
from elastrain_runtime.core.replica import Recipe, Replica
from elastrain_runtime.core.stop_signal import exit_as_stopped
from elastrain_runtime.data.serving import serve

_RETRY_SECONDS = 0.2
_CHIEFS_PYTHON = "ELASTRAIN_CHIEFS_PYTHON"


def main() -> NoReturn:
    node = Node(Path(os.environ["ELASTRAIN_WORKER_DIR"]))
    try:
        began_ns, settings = time.time_ns(), node.settings()
        address, chief = _find_the_chief(node, settings)
        _become_like(chief, node.root)
        node.record_span("start", began_ns)
        with contextlib.suppress(LinkLost):
            _work(settings, address, chief["loader"])
    except Replaced:
        exit_as_stopped()
    except Declined as why:
        reason = f"It gets no more workers, because {why}."
        patiently(lambda: node.call("DeclineToJoin", reason=reason))
        exit_as_stopped(0)
    # The next chief may set its libraries up otherwise, which only a new process can follow.
    time.sleep(_RETRY_SECONDS)
    _start_again(sys.executable)


def _find_the_chief(node: Node, settings: Settings) -> tuple[str, Header]:
    while True:
        if address := patiently(lambda: node.call("GetGroup"))["chief_address"]:
            with contextlib.suppress(LinkLost):
                link = network_of(settings).dial(address, {"for": "its process"})
                return address, link.receive(silence_seconds())[0]
        time.sleep(_RETRY_SECONDS)


def _become_like(chief: Header, root: Path) -> None:
    def here(path: str) -> str:
        return path.replace(chief["root"], str(root))

    python = here(chief["python"])
    if python not in (sys.executable, os.getenv(_CHIEFS_PYTHON)) and os.access(python, os.X_OK):
        os.environ[_CHIEFS_PYTHON] = python
        _start_again(python)
    os.environ.update({name: here(value) for name, value in chief["environment"].items()})
    sys.path[:] = dict.fromkeys([*map(here, chief["path"]), *sys.path])


def _work(settings: Settings, address: str, loader: str) -> None:
    """Until the chief is lost."""
    network = network_of(settings)
    hello: Header = {"worker_id": settings.worker_id}
    for_batches = hello | {"for": "batches", "is_data_worker": settings.is_data_worker}
    try:
        load = pkgutil.resolve_name(loader)
    except ImportError as error:
        raise Declined(f"an added worker cannot load the framework ({cause_of(error)})") from None
    if settings.is_data_worker:
        serve(network.dial(address, for_batches))
        return

    makes_batches = threading.Event()

    def load_then_make_batches(recipe: Recipe) -> Replica:
        """In this order, since a framework takes the chief's settings only before its first op."""
        replica: Replica = load(recipe)
        if not makes_batches.is_set():
            makes_batches.set()
            threading.Thread(target=serve, args=[network.dial(address, for_batches)], daemon=True).start()
        return replica

    collectives = Collectives(NcclOffer(**settings.nccl))
    member = Member(settings.worker_id, network, load_then_make_batches, silence_seconds(), collectives)
    hello |= {"for": "training", "address": member.address, "device_type": settings.device_type}
    signal.signal(signal.SIGTERM, lambda number, frame: member.must_leave.set())
    try:
        with contextlib.suppress(LinkLost):
            member.serve(network.dial(address, hello))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if member.must_leave.is_set():
        exit_as_stopped()


def _start_again(python: str) -> NoReturn:
    os.execv(python, [python, "-P", "-m", "elastrain_runtime.worker"])


if __name__ == "__main__":
    main()
