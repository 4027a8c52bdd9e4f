"""What a call to `fit` changes in the script's Python objects.

A resumed script makes its objects again, so a checkpoint holds only how they differ from the start of the
call. The differences are put back in place, and whoever else holds such an object sees them too.
"""

import contextlib
import importlib
import io
import math
import operator
import pickle
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from elastrain_runtime.core.checkpoints import holders, local_functions
from elastrain_runtime.core.checkpoints.holders import Rule, Slots, is_atom
from elastrain_runtime.core.checkpoints.reach import MAX_OBJECTS, Reach, Reached, path_of
from elastrain_runtime.core.checkpoints.renames import may_be_a_path
from elastrain_runtime.core.checkpoints.secrets import Secrets
from elastrain_runtime.core.errors import Inexact, cause_of

Reducer = Callable[[Any], Any]
"""How a framework's new objects are pickled: what `__reduce__` would return, or NotImplemented."""

_MAX_TEXTS = 2000
_SMALL_ITEMS = 2**16


@contextlib.contextmanager
def undoing_changes(roots: Iterable[tuple[str, Any]], rule: Rule) -> Iterator[list[str]]:
    """At the end the list has the paths of the numbers and the generators that had changed."""
    (reach := Reach(rule)).add(roots)
    watched = [each for each in reach.by_id.values() if each.holder.is_generator or not each.holder.mark]
    before = [each.holder.read(each.thing) for each in watched]
    changed: list[str] = []
    try:
        yield changed
    finally:
        for each, slots in zip(watched, before, strict=True):
            now = each.holder.read(each.thing)
            if each.holder.is_generator:
                changed += [each.path] * (pickle.dumps(now) != pickle.dumps(slots))
            elif _is_untouched(now, slots):
                continue
            else:
                numbers = (
                    key for key, value in _differing(now, slots).items() if isinstance(value, int | float)
                )
                changed += [path_of(each.path, key) for key in numbers if key in slots]
            each.holder.write(each.thing, slots)


class _Change(NamedTuple):
    keys: list[Any]
    """All that the object has now, in order."""
    values: Slots
    """Those that differ."""


class PythonState:
    def __init__(
        self, roots: Iterable[tuple[str, Any]], rule: Rule, reducer: Reducer, secrets: Secrets
    ) -> None:
        self._reach, self._reducer, self._secrets = Reach(rule), reducer, secrets
        self._reach.add(roots)
        self._remade_services: set[str] = set()
        self._captured_services: dict[str, Any] = {}
        self._ever_changed: set[int] = set()
        self.texts = dict(self._texts())
        self.not_kept = "" if self._reach.is_complete else f"its callbacks reach over {MAX_OBJECTS:,} objects"
        """Why a resume would not be exact, as a clause."""
        for each in self._reach.by_id.values():
            if each.holder is holders.OPAQUE:
                self.not_kept = self.not_kept or _cannot_keep(each.path, each.thing)

    def name(self, things: Iterable[tuple[str, Any]]) -> None:
        """Newer objects that a resumed script will have made too, by the time it needs them."""
        self._reach.add(things)

    def things(self) -> list[Any]:
        """All that the roots lead to, in the order in which it was met, less the modules' namespaces."""
        return [each.thing for each in self._reach.by_id.values() if not each.holder.goes_by_names]

    @contextlib.contextmanager
    def disregarding_changes(self, before_walking: Callable[[], None]) -> Iterator[None]:
        """For what a resumed script does too, such as building the model."""
        walked = [each for each in self._reach.by_id.values() if each.holder.goes_by_names]
        before = [each.holder.read(each.thing) for each in walked]
        yield
        before_walking()
        for each, slots in zip(walked, before, strict=True):
            now = each.holder.read(each.thing)
            changed = _differing(now, slots)
            each.slots = {k: v for k, v in each.slots.items() if k in now or k not in slots} | changed
            self._reach.add((path_of(each.path, key), value) for key, value in changed.items())

    def expect_services(self) -> None:
        """Those that there are now, such as open files and progress bars, a resumed script will have too."""
        self._remade_services = set(self._new_services(self._changes(with_contents=False)))

    def flush_files(self, is_just_captured: bool = False) -> None:
        new = self._captured_services if is_just_captured else self._new_services(self._changes(False))
        known = (each.thing for each in self._reach.by_id.values() if each.holder.is_service)
        for service in [*known, *new.values()]:
            if isinstance(service, io.IOBase):
                with contextlib.suppress(OSError, ValueError):
                    service.flush()

    def capture(self, is_final: bool = False, with_contents: bool = True) -> tuple[bytes, str]:
        """Also what it had to leave out, as a clause. A resume passes over a call whose state `is_final`.

        Without contents, large arrays and tables are not looked into.
        """
        changes, left_out = self._changes(with_contents), ""
        self._captured_services = self._new_services(changes)
        services = {
            id(thing): path
            for path, thing in self._captured_services.items()
            if is_final or path in self._remade_services
        }
        try:
            return self._pickled(changes, services), self.not_kept
        except Exception:
            for path, change in changes.items():
                for key, value in list(change.values.items()):
                    try:
                        self._pickled(value, services)
                    except Exception:
                        left_out = left_out or _cannot_keep(path_of(path, key), value)
                        del change.values[key]
        return self._pickled(changes, services), self.not_kept or left_out

    def restore(self, captured: bytes, renamed: Callable[[str], str]) -> None:
        """Raises Inexact, after it has put back all that it can."""
        known = self._reach.by_path
        services = self._new_services(self._changes(with_contents=False))
        secrets = self._secrets
        absent: list[str] = []

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                kind, name = reference[0], reference[1].decode(errors="surrogatepass")
                if kind == "text":
                    return renamed(secrets.shown_in(name))
                if kind == "service":
                    return services.get(name)
                absent.extend([name] * (name not in known))
                return known[name].thing if name in known else None

        try:
            changes: dict[str, _Change] = Unpickler(io.BytesIO(captured)).load()
        except Exception as error:
            raise Inexact(f"the state of its callbacks cannot be read ({cause_of(error)})") from None
        for path, each in known.items():
            try:
                self._put_back(each, changes.get(path))
            except Exception:
                absent.append(path)
        if absent := absent or sorted(changes.keys() - known.keys()):
            raise Inexact(f"{absent[0]} is not what it was before the job stopped")

    def _put_back(self, reached: Reached, change: _Change | None) -> None:
        if reached.holder.mark:
            if change:
                reached.holder.write(reached.thing, change.values)
                self._ever_changed.add(id(reached.thing))
            return
        wanted = reached.slots
        if change:
            merged = wanted | change.values
            wanted = {key: merged[key] for key in change.keys if key in merged}
        now = reached.holder.read(reached.thing)
        if not _is_untouched(now, wanted) and (list(now) != list(wanted) or _differing(now, wanted)):
            reached.holder.write(reached.thing, wanted)

    def _changes(self, with_contents: bool) -> dict[str, _Change]:
        changes = {}
        for identity, each in self._reach.by_id.items():
            if not each.holder.mark:
                now = each.holder.read(each.thing)
                if not self._reach.has_iterators and _is_untouched(now, each.slots):
                    continue
                if (values := _differing(now, each.slots)) or now.keys() != each.slots.keys():
                    changes[each.path] = _Change(list(now), values)
            elif (with_contents or _is_small(each.thing)) and self._has_other_content(identity, each):
                self._ever_changed.add(identity)
                changes[each.path] = _Change([], each.holder.read(each.thing))
        return changes

    def _has_other_content(self, identity: int, reached: Reached) -> bool:
        assert reached.holder.mark
        return identity in self._ever_changed or reached.holder.mark(reached.thing) != reached.mark

    def _new_services(self, changes: dict[str, _Change]) -> dict[str, Any]:
        values = [(path_of(path, key), v) for path, each in changes.items() for key, v in each.values.items()]
        found = self._reach.beyond(values).values()
        return {each.path: each.thing for each in found if each.holder.is_service}

    def _pickled(self, value: Any, services: dict[int, str]) -> bytes:
        known, reducer, secrets, file = self._reach.by_id, self._reducer, self._secrets, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: Any) -> Any:
                if type(thing) is str:
                    text = secrets.hidden_in(thing)
                    return _reference("text", text) if "/" in text or text != thing else None
                if id(thing) in known:
                    return _reference("known", known[id(thing)].path)
                return _reference("service", services[id(thing)]) if id(thing) in services else None

            def reducer_override(self, thing: Any) -> Any:
                if isinstance(thing, PurePath):
                    return type(thing), (str(thing),)
                if (
                    isinstance(thing, io.TextIOWrapper)
                    and isinstance(thing.name, str)
                    and thing.mode[0] in "wax"
                ):
                    return _reopened, (thing.name, thing.encoding, thing.closed)
                if isinstance(thing, types.ModuleType):
                    return importlib.import_module, (thing.__name__,)
                if isinstance(thing, types.FunctionType):
                    return local_functions.reduced(thing)
                return reducer(thing)

        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()

    def _texts(self) -> Iterator[tuple[str, str]]:
        slots = ((each.path, *slot) for each in self._reach.by_id.values() for slot in each.slots.items())
        texts = ((path, key, value) for path, key, value in slots if isinstance(value, str | PurePath))
        for _, (path, key, value) in zip(range(_MAX_TEXTS), texts, strict=False):
            if is_atom(key) and may_be_a_path(self._secrets.hidden_in(str(value))):
                yield path_of(path, key), str(value)


def _reference(kind: str, name: str) -> tuple[str, bytes]:
    """As bytes, since pickle asks about the parts of a reference too."""
    return kind, name.encode(errors="surrogatepass")


def _reopened(path: str, encoding: str, is_closed: bool) -> Any:
    file = open("/dev/null" if is_closed else path, "a", encoding=encoding)  # noqa: SIM115
    if is_closed:
        file.close()
    return file


def _is_small(thing: Any) -> bool:
    shape = getattr(thing, "shape", ())
    return math.prod(shape) <= _SMALL_ITEMS


def _is_untouched(now: Slots, then: Slots) -> bool:
    """A quick way to tell, for the many objects that are only read."""
    if len(now) != len(then) or not all(map(operator.is_, now, then)):
        return False
    if type(one := now.get("items")) is tuple and type(other := then["items"]) is tuple and len(now) == 1:
        return len(one) == len(other) and all(map(operator.is_, one, other))
    return all(map(operator.is_, now.values(), then.values()))


def _differing(now: Slots, then: Slots) -> Slots:
    return {key: value for key, value in now.items() if key not in then or not _is_same(value, then[key])}


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    if one is other:
        return is_atom(one) or not _moves_on_by_itself(one)
    if type(one) is not type(other):
        return False
    return bool((is_atom(one) or isinstance(one, types.MethodType)) and one == other)


def _moves_on_by_itself(thing: Any) -> bool:
    return isinstance(thing, Iterator) and holders.holder_of(thing) is None


def _cannot_keep(path: str, thing: Any) -> str:
    return f"a checkpoint cannot keep {path.removeprefix('__main__.')}, a {type(thing).__name__}"
