"""The checks. Each returns a sentence, or raises Failure or Skipped."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from elastrain_runtime.core.collectives.choice import NcclOffer
from elastrain_runtime.gpu_check import scripts
from elastrain_runtime.gpu_check.stand_in import Action, Failure, JobOptions, StandInJob

_SCRIPTS = Path(scripts.__file__).parent
_CAP_MIB = 512
_COMMAND_SECONDS = 150


class Skipped(Exception):
    """The message is a sentence."""


class Framework(NamedTuple):
    name: str
    packages: Sequence[str]
    script: Path
    card: str
    """An expression for the version and the first card's name, which fails without one."""
    vectors: tuple[str, str]
    """On a CPU, and on a card."""

    def missing(self) -> str:
        return next((each for each in self.packages if not importlib.util.find_spec(each)), "")


FRAMEWORKS = [
    Framework(
        "PyTorch",
        ["torch", "cloudpickle"],
        _SCRIPTS / "torch_job.py",
        "torch.__version__, torch.cuda.get_device_name()",
        ("torch:cpu", "torch:cuda"),
    ),
    Framework(
        "Keras",
        ["tensorflow", "keras", "cloudpickle"],
        _SCRIPTS / "keras_job.py",
        "tensorflow.__version__, tensorflow.config.list_physical_devices('GPU')[0].name",
        ("tensorflow:CPU:0", "tensorflow:GPU:0"),
    ),
]


def python(*arguments: object) -> str:
    """Its last line of output."""
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TF_FORCE_GPU_ALLOW_GROWTH": "true", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    try:
        ended = subprocess.run(
            command, env=os.environ | env, capture_output=True, text=True, timeout=_COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"It did not end within {_COMMAND_SECONDS} s.") from None
    if ended.returncode:
        raise Failure(ended.stderr.strip()[-2000:] or f"It ended with {ended.returncode}.")
    return ended.stdout.strip().rpartition("\n")[2]


class Checks:
    def __init__(self, nccl: NcclOffer, has_a_gpu: bool) -> None:
        self._nccl, self._has_a_gpu = nccl, has_a_gpu

    def all(self, frameworks: Sequence[Framework]) -> Iterator[tuple[str, Callable[[], str]]]:
        yield "NCCL's self-test", self._self_test
        yield "what the watchdog reads", self._watchdog
        yield "freezing a process", self.freezing
        for each in frameworks:
            checks: dict[str, Callable[[Framework], str]] = {
                "the card": self._card,
                "sums over sockets": functools.partial(self._conformance, is_nccl=False),
                "sums over NCCL": functools.partial(self._conformance, is_nccl=True),
                "one hash": self.one_hash,
                "a memory cap": self._cap,
                "the step's cost": self._cost,
            }
            for name, check in checks.items():
                yield f"{each.name}: {name}", functools.partial(_if_installed, each, check)

    def _require_a_gpu(self) -> None:
        if not self._has_a_gpu:
            raise Skipped("It needs a GPU.")

    def _self_test(self) -> str:
        self._require_a_gpu()
        if not self._nccl.library:
            raise (Skipped if "not installed" in self._nccl.why_not else Failure)(f"{self._nccl.why_not}.")
        return f"{self._nccl.library} copies."

    def _watchdog(self) -> str:
        self._require_a_gpu()
        if not importlib.util.find_spec("pynvml"):
            raise Skipped("nvidia-ml-py is not installed.")
        return python(_SCRIPTS / "hold_memory.py")

    def freezing(self) -> str:
        self._require_a_gpu()
        if not importlib.util.find_spec("pynvml"):
            raise Skipped("nvidia-ml-py is not installed.")
        if "older than 570" in (said := python(_SCRIPTS / "freeze.py")):
            raise Skipped(said)
        return said

    def _card(self, framework: Framework) -> str:
        self._require_a_gpu()
        return python("-c", f"import {framework.packages[0]}; print({framework.card})")

    def _conformance(self, framework: Framework, is_nccl: bool) -> str:
        if is_nccl and not self._nccl.library:
            raise Skipped(f"{self._nccl.why_not}.")
        python(
            "-m",
            "elastrain_runtime.gpu_check.conformance",
            framework.vectors[self._has_a_gpu],
            *[self._nccl.library] * is_nccl,
        )
        return "Two and three ranks get the bits of one, and a dead peer is not waited for."

    def one_hash(self, framework: Framework) -> str:
        grow, late = StandInJob.grow, 150 if self._has_a_gpu else 8
        calm = self._job(framework, ["hash"])
        disturbed = self._job(framework, ["hash"], actions={2: grow, 4: grow, late: StandInJob.kill})
        sizes, hashes = (
            [each["to_workers"] for each in disturbed.resizes],
            [each.report["weights_sha256"] for each in (calm, disturbed)],
        )
        if sizes != [2, 3, 2] or hashes[0] != hashes[1] or not hashes[0]:
            raise Failure(
                f"One worker gave {hashes[0]}, and {sizes} gave {hashes[1]}. {disturbed.log[-2000:]}"
            )
        remarks = re.findall(r"elastrain: (.*)", disturbed.log)
        return " ".join([f"{hashes[0][:16]} on one worker, and through two resizes and a kill.", *remarks])

    def _cap(self, framework: Framework) -> str:
        self._require_a_gpu()
        env = {"ELASTRAIN_MEMORY_CAP_BYTES": str(_CAP_MIB << 20)}
        self._job(framework, ["cap", str(_CAP_MIB // 4)], env=env)
        try:
            self._job(framework, ["cap", str(_CAP_MIB)], env=env)
        except Failure as failure:
            if not re.search("OutOfMemory|ResourceExhausted", str(failure)):
                raise
            return f"Under a cap of {_CAP_MIB} MiB, less is given and more is refused."
        raise Failure(f"It went past its cap of {_CAP_MIB} MiB.")

    def _cost(self, framework: Framework) -> str:
        batch = 256 if self._has_a_gpu else 16
        while True:
            try:
                plain, accumulated = (
                    float(python(framework.script, "cost", batch, n).split()[1]) for n in (1, 4)
                )
                break
            except Failure as failure:
                if batch <= 16 or not re.search("OutOfMemory|ResourceExhausted", str(failure)):
                    raise
                batch //= 2
        ours = float(re.findall(r"seconds (\S+)", self._job(framework, ["cost", str(batch), "1"]).log)[-1])
        model = "ResNet-50" if self._has_a_gpu else "A small net"
        return (
            f"{model} at batch {batch}, in 4 parts: {ours * 1000:.0f} ms. That is {ours / plain:.2f} of a "
            f"plain step, and {ours / accumulated:.2f} of a deterministic accumulation of 4."
        )

    def _job(
        self,
        framework: Framework,
        arguments: list[str],
        actions: Mapping[int, Action] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> "_Ended":
        options = JobOptions(env=env or {}, nccl=self._nccl)
        with (
            tempfile.TemporaryDirectory() as folder,
            StandInJob(Path(folder), [framework.script, *arguments], options) as job,
        ):
            return _Ended(job.run(actions), job.resizes, job.log)


class _Ended(NamedTuple):
    report: dict[str, Any]
    resizes: list[dict[str, Any]]
    log: str


def _if_installed(framework: Framework, check: Callable[[Framework], str]) -> str:
    if missing := framework.missing():
        raise Skipped(f"{missing} is not installed.")
    return check(framework)
