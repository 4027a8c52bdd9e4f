"""The ways in which a Python object can hold state, and which of them fits an object."""

import array
import csv
import dataclasses
import datetime
import enum
import functools
import gc
import hashlib
import io
import os
import pickle
import random
import sys
import sysconfig
import tempfile
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from elastrain_runtime.core.link import bytes_of

Slots = dict[Any, Any]

_ATOMS = (
    type(None), bool, int, float, complex, str, bytes, range, slice, frozenset, PurePath, enum.Enum,
    np.generic, np.dtype, np.ufunc, datetime.date, datetime.timedelta, types.CodeType, types.EllipsisType,
)  # fmt: skip
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_OWN_CODE = str(PurePath(__file__).parents[2]) + os.sep
_SERVICE_PACKAGES = {
    "_thread", "aim", "boto3", "botocore", "clearml", "comet_ml", "concurrent", "elastrain",
    "elastrain_runtime", "httpx", "IPython", "logging", "loguru", "mlflow", "multiprocessing", "neptune",
    "os", "psutil", "requests", "rich", "socket", "sqlite3", "ssl", "subprocess", "tempfile", "tensorboard",
    "tensorboardX", "threading", "tqdm", "typing", "urllib3", "wandb", "weakref",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Holder:
    """One way to hold state."""

    read: Callable[[Any], Slots]
    write: Callable[[Any, Slots], Any] = lambda thing, slots: None
    mark: Callable[[Any], Any] | None = None
    """For an object whose content is not walked. It differs once the content does."""
    goes_by_names: bool = False
    """Whether `read` finds more as more of the script's code is met."""
    leads_to: Callable[[Any], Slots] = lambda thing: {}
    """Further objects, in places that a resume leaves as they are."""
    is_generator: bool = False
    is_service: bool = False
    """It stands for something outside the script: a file, a screen, a server.

    A resumed script makes its own.
    """


class Holding:
    """An object of the runtime's that stands for state of the script's."""

    holder: Holder


FIXED = Holder(lambda thing: {})
"""It holds nothing that changes, or nothing that is kept here."""
SERVICE = Holder(lambda thing: {}, is_service=True)
OPAQUE = Holder(lambda thing: {})
"""It may change, unseen."""

Rule = Callable[[Any, set[str]], Holder | None]
"""A framework's way with its own objects. It also gets the names that the script's code uses."""


def is_atom(thing: Any) -> bool:
    return isinstance(thing, _ATOMS)


def is_scripts_own(filename: str | None) -> bool:
    if not filename or filename.startswith((_STANDARD_LIBRARY, _OWN_CODE, "<frozen")):
        return False
    return "-packages/" not in filename and not filename.endswith(".so")


def attributes(is_kept: Callable[[str], bool] = lambda name: True, goes_by_names: bool = False) -> Holder:
    """Of an object or a module's dictionary. They are set directly, past any property or tracking."""

    def namespace(thing: Any) -> Slots:
        return thing if type(thing) is dict else vars(thing)

    def read(thing: Any) -> Slots:
        return {name: value for name, value in list(namespace(thing).items()) if is_kept(name)}

    def write(thing: Any, slots: Slots) -> None:
        for name in read(thing).keys() - slots.keys():
            del namespace(thing)[name]
        namespace(thing).update(slots)

    return Holder(read, write, goes_by_names=goes_by_names)


def through(*names: str) -> Holder:
    """For an object that cannot change, but leads to others."""
    return Holder(lambda thing: {name: getattr(thing, name, None) for name in names})


def content(get: Callable[[Any], Any], put: Callable[[Any, Any], Any], mark: Callable[[Any], Any]) -> Holder:
    return Holder(
        lambda thing: {"content": get(thing)}, lambda thing, slots: put(thing, slots["content"]), mark
    )


def checksum(values: Any) -> tuple[Any, ...]:
    return values.shape, zlib.crc32(bytes_of(values))


def holder_of(thing: Any) -> Holder | None:
    """None for a value that is stored whole each time, as an iterator is."""
    kind = type(thing)
    if isinstance(thing, Holding):
        return thing.holder
    if isinstance(thing, types.FunctionType):
        return _FUNCTION if is_scripts_own(thing.__code__.co_filename) else through("__wrapped__")
    if isinstance(thing, type):
        return _CLASS if is_scripts_class(thing) else FIXED
    if isinstance(thing, np.ndarray):
        return _OBJECT_ARRAY if thing.dtype.hasobject else _ARRAY if thing.flags.writeable else FIXED
    for kinds, holder in _BY_TYPE:
        if isinstance(thing, kinds):
            return holder
    if not is_scripts_class(kind):
        if isinstance(thing, io.IOBase) and not isinstance(thing, io.BytesIO | io.StringIO):
            return SERVICE
        if (package := str(kind.__module__).partition(".")[0]) in _SERVICE_PACKAGES:
            return SERVICE
        if package == "matplotlib" and hasattr(thing, "figure"):  # what is drawn there cannot be put back
            return OPAQUE
        if package == "h5py":  # it would write over a restored file from what it has cached
            return OPAQUE if thing and getattr(thing, "file", None) and thing.file.mode != "r" else SERVICE
        if isinstance(thing, types.GeneratorType):
            return OPAQUE if thing.gi_frame else FIXED
        if not (hasattr(thing, "__dict__") or hasattr(kind, "__slots__")):
            return OPAQUE if not _pickle_of(thing) else None if isinstance(thing, Iterator) else FIXED
        if any(getattr(kind, name) is not getattr(object, name) for name in ("__getstate__", "__reduce__")):
            return _PICKLED if _pickle_of(thing) else OPAQUE
    return _OBJECT


def is_scripts_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_scripts_own(getattr(module, "__file__", None))


def _pickle_of(thing: Any) -> bytes:
    try:
        return pickle.dumps(thing, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return b""


def _take_on(thing: Any, pickled: bytes) -> None:
    other = pickle.loads(pickled)
    if isinstance(thing, io.IOBase):
        thing.__setstate__(other.__getstate__())  # type: ignore[attr-defined]
    else:
        _OBJECT.write(thing, _OBJECT.read(other))


def _slot_names(thing: Any) -> list[str]:
    members = (item for kind in type(thing).__mro__ for item in vars(kind).items())
    return [
        name for name, each in members if isinstance(each, types.MemberDescriptorType) and "__" not in name
    ]


def _read_object(thing: Any) -> Slots:
    slots = {name: getattr(thing, name) for name in _slot_names(thing) if hasattr(thing, name)}
    return slots | getattr(thing, "__dict__", {})


def _write_object(thing: Any, slots: Slots) -> None:
    in_slots = slots.keys() & _slot_names(thing)
    for name in in_slots:
        object.__setattr__(thing, name, slots[name])
    if hasattr(thing, "__dict__"):
        attributes().write(thing, {name: value for name, value in slots.items() if name not in in_slots})


def _read_class(kind: type) -> Slots:
    own = {name: value for name, value in vars(kind).items() if not name.startswith(("__", "_abc_"))}
    methods = {name: value for name, value in vars(kind).items() if isinstance(value, types.FunctionType)}
    return own | methods | {"__bases__": kind.__bases__}


def _write_class(kind: type, slots: Slots) -> None:
    for name, value in slots.items():
        if name != "__bases__" and vars(kind).get(name, slots) is not value:
            setattr(kind, name, value)


def _refill(add: str) -> Callable[[Any, Slots], None]:
    def write(thing: Any, slots: Slots) -> None:
        # By the built-in type's own methods: a framework's list may refuse changes once a model is built.
        kind = next(each for each in (list, set, deque, bytearray) if isinstance(thing, each))
        kind.clear(thing)
        getattr(kind, add)(thing, slots.get("items", ()))

    return write


def _write_dict(thing: Any, slots: Slots) -> None:
    thing.clear()
    for key, value in slots.items():
        thing[key] = value


def _read_cell(cell: types.CellType) -> Slots:
    try:
        return {"": cell.cell_contents}
    except ValueError:  # it has not been assigned yet
        return {}


def _write_cell(cell: types.CellType, slots: Slots) -> None:
    if slots:
        cell.cell_contents = slots[""]


def _referents(thing: Any) -> Slots:
    return dict(enumerate(each for each in gc.get_referents(thing) if callable(each)))


def _assign(thing: Any, values: Any) -> None:
    thing[...] = values


def _write_objects(thing: Any, slots: Slots) -> None:
    for index, item in enumerate(slots["items"]):
        thing.flat[index] = item


def _generator(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Holder:
    """Always stored: the resumed script may have seeded it by the clock."""
    return dataclasses.replace(content(get, put, mark=lambda thing: object()), is_generator=True)


_OBJECT = Holder(_read_object, _write_object)
_CLASS = Holder(_read_class, _write_class)
_FUNCTION = through("__closure__", "__defaults__", "__kwdefaults__", "__dict__")
_ARRAY = content(np.array, _assign, checksum)
_OBJECT_ARRAY = Holder(lambda thing: {"items": tuple(thing.flat)}, _write_objects)
_PICKLED = content(_pickle_of, _take_on, lambda thing: hashlib.sha256(_pickle_of(thing)).digest())
_BY_TYPE: list[tuple[Any, Holder]] = [
    (dict, Holder(dict, _write_dict)),
    (list | deque, Holder(lambda thing: {"items": tuple(thing)}, _refill("extend"))),
    (set, Holder(lambda thing: {"items": frozenset(thing)}, _refill("update"))),
    (bytearray, Holder(lambda thing: {"items": bytes(thing)}, _refill("extend"))),
    (
        array.array,
        content(lambda thing: thing[:], lambda thing, new: thing.__setitem__(slice(None), new), bytes),
    ),
    (types.CellType, Holder(_read_cell, _write_cell)),
    (types.MethodType, through("__self__", "__func__")),
    (types.BuiltinMethodType | types.MethodWrapperType, through("__self__")),
    (functools.partial, through("func", "args", "keywords")),
    (property, through("fget", "fset")),
    (staticmethod | classmethod | functools._lru_cache_wrapper, through("__wrapped__")),
    (types.ModuleType | types.MemberDescriptorType | types.GetSetDescriptorType, FIXED),
    (types.MappingProxyType | dataclasses.Field | types.GenericAlias | types.UnionType, FIXED),
    (type(csv.writer(io.StringIO())), Holder(lambda thing: {}, leads_to=_referents, is_service=True)),
    (tempfile.TemporaryDirectory, Holder(lambda thing: {"name": thing.name}, is_service=True)),
    (random.SystemRandom, FIXED),
    (random.Random, _generator(random.Random.getstate, random.Random.setstate)),
    (np.random.RandomState, _generator(np.random.RandomState.get_state, np.random.RandomState.set_state)),
    (np.random.Generator, through("bit_generator")),
    (
        np.random.BitGenerator,
        _generator(lambda bits: bits.state, lambda bits, new: setattr(bits, "state", new)),
    ),
]
