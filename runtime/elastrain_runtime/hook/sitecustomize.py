"""Loaded by every Python process of a job, before its script. It needs only the standard library.

It caps the framework's memory. In a live job it also seeds the global generators, and hands training to the
runtime once the script imports Keras or PyTorch. It imports none of these itself, so a job that does not use
them pays nothing.
"""

from __future__ import annotations

import gc
import importlib.machinery
import importlib.util
import os
import random
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


SUPPORTED = {
    "keras": ((3, 16), (3, 16)),
    "torch": ((2, 6), (2, 13)),
    "transformers": ((5, 0), (5, 27)),
    "lightning": ((2, 4), (2, 6)),
    "pytorch_lightning": ((2, 4), (2, 6)),
}
"""The oldest and the newest minor version. The runtime uses private names of each."""
_OUT_OF_MEMORY = ("ResourceExhaustedError", "OutOfMemoryError")
_PR_SET_PTRACER = 0x59616D61


class _AfterImport:
    """A finder that finds nothing itself, but runs an action once a module has been executed."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions = actions
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: Any) -> None:
            # These imports make a million objects and no garbage, and the collector would scan them often.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                execute(module)
            finally:
                if was_collecting:
                    gc.enable()
            self._actions.pop(name, lambda module: None)(module)

        loader.exec_module = execute_then_act
        return spec


class _Lender:
    """It lends a package of the node's install to a Python of the user's own, and nothing else of it."""

    def __init__(self, name: str, folder: str) -> None:
        self._name, self._folder = name, folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.machinery.PathFinder.find_spec(name, [self._folder]) if name == self._name else None


class _JobSeed(int):
    """So that the runtime can tell it from a seed that the script has set."""

    is_elastrains = True


def _seed_numpy(numpy_random: Any, seed: int) -> None:
    numpy_random.seed(seed)
    # `default_rng()` without a seed draws from here. Forked children must not all draw the same.
    entropy = random.Random(f"numpy {seed}")
    os.register_at_fork(after_in_child=entropy.seed)
    numpy_random.bit_generator.randbits = entropy.getrandbits


def _take_over_fit(trainer_module: Any) -> None:
    if not _is_supported("keras", "this job is plain Keras, on one worker"):
        return
    trainer = trainer_module.Trainer
    keras_fit = trainer.fit

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            from elastrain_runtime.frameworks.keras import takeover
        except ImportError as error:
            print(f"elastrain: this fit is plain Keras, on one worker: {error}", file=sys.stderr)
            return keras_fit(self, *args, **kwargs)
        try:
            return takeover.fit(keras_fit, self, args, kwargs)
        except Exception as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # leave out this frame
            raise

    import functools

    trainer.fit = functools.update_wrapper(fit, keras_fit)
    trainer.fit.elastrain_hook = True


def _is_supported(package: str, otherwise: str) -> bool:
    import importlib.metadata

    version, (oldest, newest) = importlib.metadata.version(package), SUPPORTED[package]
    numbers = tuple(int(each) if each.isdigit() else 0 for each in version.split(".")[:2])
    if not oldest <= numbers <= newest:
        span = " to ".join(f"{major}.{minor}" for major, minor in sorted({oldest, newest}))
        print(f"elastrain: {otherwise}, because it has {package} {version}. Use {span}.", file=sys.stderr)
    return oldest <= numbers <= newest


def _take_over_torch(torch: Any, actions: dict[str, Callable[[Any], None]]) -> None:
    plainly = "this job is plain PyTorch, on one worker"
    if not _is_supported("torch", plainly):
        return
    try:
        from elastrain_runtime.frameworks.torch.takeover import Takeover
    except (ImportError, SyntaxError, TypeError) as error:
        print(f"elastrain: {plainly}. It needs Python 3.11 or later, with NumPy: {error}", file=sys.stderr)
        return
    takeover = torch._elastrain = Takeover()

    def entering(package: str, enter: Callable[[Any], None]) -> Callable[[Any], None]:
        def action(module: Any) -> None:
            if _is_supported(package, "its Trainer counts as a loop written by hand"):
                enter(module)

        return action

    actions["transformers.trainer"] = entering("transformers", takeover.enter_transformers)
    actions["lightning.pytorch.loops.fit_loop"] = entering("lightning", takeover.enter_lightning)
    actions["pytorch_lightning.loops.fit_loop"] = entering("pytorch_lightning", takeover.enter_lightning)


def _cap_torch(torch: Any, cap_bytes: int) -> None:
    """Once CUDA starts, since a script may fork before that."""

    def cap() -> None:
        for card in range(torch.cuda.device_count()):
            share = cap_bytes / torch.cuda.get_device_properties(card).total_memory
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), card)

    torch.cuda._lazy_call(cap)


def _cap_gpu_memory(context_module: Any, cap_mib: int) -> None:
    """In the options that make the allocator, so that the script's own calls to tf.config still work."""
    compute = context_module.Context._compute_gpu_options

    def capped(self: Any) -> Any:
        options = compute(self)
        cards = options.experimental.virtual_devices
        while len(cards) < len(options.visible_device_list.replace(",", " ").split()):
            cards.add()
        for card in cards:
            asked = list(card.memory_limit_mb) or [cap_mib]
            card.memory_limit_mb[:] = [limit * min(cap_mib / (sum(asked) or 1), 1) for limit in asked]
        options.allow_growth = False  # it does not go with a limit, and TF_FORCE_GPU_ALLOW_GROWTH stands in
        return options

    context_module.Context._compute_gpu_options = capped


def _mark_running_out_of_memory(worker_folder: str) -> None:
    report = sys.excepthook

    def mark_and_report(kind: Any, error: Any, frames: Any) -> None:
        cause, depth = error, 0
        while cause is not None and type(cause).__name__ not in _OUT_OF_MEMORY and depth < 100:
            cause, depth = cause.__cause__ or cause.__context__, depth + 1
        # TensorFlow has the same error for a full disk, and for too many open files.
        if cause is not None and any(
            word in str(cause).lower() for word in ("oom", "alloc", "out of memory")
        ):
            import contextlib

            with contextlib.suppress(OSError):
                open(os.path.join(worker_folder, "out-of-memory"), "w").close()
        report(kind, error, frames)

    sys.excepthook = mark_and_report


def _let_stacks_be_read() -> None:
    """Under Yama's usual setting only an ancestor may read a process, and py-spy is none. This gives the
    job's own account that right back."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as file:
            if file.read().strip() != "1":
                return
        import ctypes
    except (OSError, ImportError):
        return

    def allow() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)

    allow()
    os.register_at_fork(after_in_child=allow)


def _watch_files() -> dict[str, Callable[[Any], None]]:
    """A resume must know what the script has read and written.

    HDF5 and TensorFlow go past Python's `open`.
    """
    try:
        from elastrain_runtime.core.checkpoints import written_files
        from elastrain_runtime.data import opened_files  # noqa: F401
    except (ImportError, SyntaxError, TypeError):  # another Python, in which no fit is elastic
        return {}
    return {
        "h5py._hl.files": written_files.watch_h5py,
        "tensorflow.python.lib.io.file_io": written_files.watch_gfile,
    }


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _seed_of_this_process(job_seed: int, arguments: list[str]) -> int:
    """A script's first start has the job's seed. Its later ones, as in a shell loop, each have another."""
    program = next((word for word in arguments if word == "-c" or not word.startswith("-")), "")
    try:
        path = os.path.join(os.environ["ELASTRAIN_WORKER_DIR"], f"starts-of-{os.path.basename(program)}")
        with open(path, "ab", buffering=0) as starts:
            starts.write(b".")
            earlier = starts.tell() - 1
    except (KeyError, OSError):
        return job_seed
    return random.Random(f"{job_seed} {earlier}").getrandbits(31) if earlier else job_seed


def _actions_of_a_live_job(job_seed: int) -> dict[str, Callable[[Any], None]]:
    actions: dict[str, Callable[[Any], None]] = {"keras.src.backend.tensorflow.trainer": _take_over_fit}
    arguments = getattr(sys, "orig_argv", [])[1:]
    if os.getenv("ELASTRAIN_CHIEF") == "1":
        actions |= _watch_files()
    # The processes of a pool are meant to draw different numbers, whether they are spawned or forked.
    if not any("from multiprocessing." in word or "loky.backend" in word for word in arguments):
        seed = _seed_of_this_process(job_seed, arguments)
        random.seed(seed)
        actions["numpy.random"] = lambda module: _seed_numpy(module, seed)
        actions["tensorflow"] = lambda module: module.random.set_seed(_JobSeed(seed))
        os.register_at_fork(after_in_child=lambda: actions.pop("numpy.random", None))

        def enter_torch(torch: Any) -> None:
            torch.manual_seed(seed)
            if os.getenv("ELASTRAIN_CHIEF") == "1" and "ELASTRAIN_WORKER_DIR" in os.environ:
                _take_over_torch(torch, actions)

        actions["torch"] = enter_torch
    return actions


def _install() -> None:
    packages = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    sys.meta_path.insert(0, _Lender("elastrain_runtime", packages))
    if "ELASTRAIN_PACKAGES_DIR" in os.environ:
        sys.meta_path.append(_Lender("cloudpickle", os.environ["ELASTRAIN_PACKAGES_DIR"]))
    is_live = "ELASTRAIN_SEED" in os.environ and os.getenv("ELASTRAIN_RESIZE") != "restart"
    actions = _actions_of_a_live_job(int(os.environ["ELASTRAIN_SEED"])) if is_live else {}
    if cap_bytes := int(os.getenv("ELASTRAIN_MEMORY_CAP_BYTES", "0")):
        actions["tensorflow.python.eager.context"] = lambda module: _cap_gpu_memory(
            module, max(cap_bytes >> 20, 1)
        )
        enter_torch = actions.get("torch", lambda torch: None)

        def cap_and_enter(torch: Any) -> None:
            _cap_torch(torch, cap_bytes)
            enter_torch(torch)

        actions["torch"] = cap_and_enter
    if "ELASTRAIN_WORKER_DIR" in os.environ:
        _mark_running_out_of_memory(os.environ["ELASTRAIN_WORKER_DIR"])
        _let_stacks_be_read()
    actions["keras"] = lambda module: None  # only so that it too is imported without the collector
    sys.meta_path.insert(0, _AfterImport(actions))


if __name__ == "sitecustomize":
    _install()
    _run_shadowed_sitecustomize()
