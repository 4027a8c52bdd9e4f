"""An added worker's side of making batches. It runs what the chief sends, and nothing of the script."""

import contextlib
import pkgutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from elastrain_runtime.core.errors import LinkLost, cause_of
from elastrain_runtime.core.link import Array, Header, Link
from elastrain_runtime.data.opened_files import MAKING_THREADS
from elastrain_runtime.data.recipe import Make, Order, StateChanged


@dataclass
class _Loaded:
    parts: dict[str, Array]
    make: Make
    lanes: ThreadPoolExecutor


def serve(link: Link) -> None:
    """Returns once the link has closed."""
    inputs: dict[str, _Loaded] = {}
    try:
        with contextlib.suppress(LinkLost):
            while True:
                request, arrays = link.receive()
                name = request["input"]
                if request["do"] == "make":
                    inputs[name].lanes.submit(_make, link, inputs[name].make, request, arrays)
                    continue
                earlier = inputs.pop(name, None)
                if earlier:
                    earlier.lanes.shutdown(wait=False)
                if request["do"] == "load":
                    try:
                        inputs[name] = _load(request, arrays, earlier.parts if earlier else {})
                    except Exception as error:
                        link.send({"id": request["id"], "error": cause_of(error)})
                    else:
                        link.send({"id": request["id"]})
    finally:
        link.close()
        for loaded in inputs.values():
            loaded.lanes.shutdown(wait=False, cancel_futures=True)


def _load(request: Header, arrays: list[Array], held: dict[str, Array]) -> _Loaded:
    parts = {name: held[name] for name in request["kept"]} | dict(zip(request["sent"], arrays, strict=True))
    make = pkgutil.resolve_name(request["loader"])(request["settings"], parts)
    return _Loaded(parts, make, ThreadPoolExecutor(request["lanes"], MAKING_THREADS))


def _make(link: Link, make: Make, request: Header, element: list[Array]) -> None:
    began, reply, batch = time.monotonic(), {"id": request["id"]}, []
    try:
        batch = make(Order(request["settings"], element))
    except BaseException as error:  # the chief makes this batch itself, and so raises what is the script's
        reply |= {"error": cause_of(error), "has_changed": isinstance(error, StateChanged)}
    with contextlib.suppress(LinkLost):
        link.send(reply | {"seconds": time.monotonic() - began}, batch)
