"""Stands in for the whole cluster, for one job on this machine. The job's processes are the real ones."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
import os
import secrets
import signal
import socketserver
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from elastrain_runtime import hook
from elastrain_runtime.core.collectives.choice import NcclOffer
from elastrain_runtime.core.node import KEY_FILE, SOCKET, Settings

_PATIENCE_SECONDS = 240.0


class Failure(Exception):
    """The message is a sentence."""


@dataclasses.dataclass(frozen=True)
class JobOptions:
    logical_workers: int = 4
    python: str = sys.executable
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    nccl: NcclOffer = dataclasses.field(default_factory=NcclOffer)
    max_data_workers: int = 0
    checkpoint_seconds: float = 3600.0


Action = Callable[["StandInJob"], object]


class StandInJob:
    def __init__(self, folder: Path, script: Sequence[str | Path], options: JobOptions) -> None:
        self._folder, self._script, self._options = folder, script, options
        self._secret, self._ids = secrets.token_hex(), itertools.count(1)
        self._changed = threading.Condition()
        self._servers: list[socketserver.BaseServer] = []
        self._actions: dict[int, Action] = {}
        self._failure: Exception | None = None
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.blobs: dict[str, bytes] = {}
        self.checkpoints: list[Any] = []
        self.report: dict[str, Any] = {}
        self.resizes: list[dict[str, Any]] = []
        self.held = ""
        """Why the job cannot resume, or gets no more workers."""
        self.chief = 0
        self.may_resume_inexact = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in list(self.processes):
            self.kill(worker)
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    @property
    def work(self) -> Path:
        return self._folder / str(self.chief) / "work"

    def run(self, actions: Mapping[int, Action] | None = None) -> dict[str, Any]:
        """With a new chief whenever one is stopped. Each action follows its step. Raises Failure."""
        self._actions = dict(actions or {})
        while True:
            self.report = {}
            self.chief = self._start(["-m", "elastrain_runtime.gpu_check.gated", *map(str, self._script)])
            try:
                code = self.processes[self.chief].wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                raise Failure(f"The job did not end. {self.log[-3000:]}") from None
            if self._failure:
                raise self._failure
            if code == 0:
                return self.report
            if code not in (128 + signal.SIGTERM, -signal.SIGKILL):
                raise Failure(f"The job ended with {code}. {self.log[-3000:]}")

    # Actions

    def grow(self, is_data_worker: bool = False) -> None:
        """Returns once the newcomer can join at the next step."""
        worker = self._start(["-m", "elastrain_runtime.worker"], is_data_worker)
        key = "data_worker_ids" if is_data_worker else "ready_ids"
        self.wait_for(lambda: worker in self.report.get(key, ()) or self.processes[worker].poll() is not None)
        if self.processes[worker].poll() is not None:
            raise Failure(f"An added worker did not join. {self.held or self.log[-3000:]}")

    def kill(self, worker: int | None = None) -> None:
        """By default the newest."""
        process = self.processes.pop(worker or max(self.processes))
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def suspend(self) -> None:
        self.processes[self.chief].terminate()

    def wait_for(self, condition: Callable[[], object]) -> None:
        with self._changed:
            for _ in range(int(_PATIENCE_SECONDS * 10)):
                if self._changed.wait_for(condition, 0.1):
                    return
        raise Failure(f"The job did not get there in time. {self.log[-3000:]}")

    # The node

    def _start(self, arguments: list[str], is_data_worker: bool = False) -> int:
        worker, options, is_chief = (
            next(self._ids),
            self._options,
            "elastrain_runtime.worker" not in arguments,
        )
        root = self._folder / str(worker)
        for name in ("work", "output", "checkpoint"):
            (root / name).mkdir(parents=True)
        (root / "uploaded.json").write_text("{}")
        (root / KEY_FILE).write_text(self._secret)
        settings = Settings(
            release="stand-in",
            worker_id=worker,
            is_data_worker=is_data_worker,
            host="127.0.0.1",
            secret=self._secret,
            authority="",
            certificate_and_key="",
            logical_workers=options.logical_workers,
            logical_workers_defaulted=False,
            exact=True,
            checkpoint_seconds=options.checkpoint_seconds,
            max_data_workers=options.max_data_workers,
            secret_names=[],
            nccl=dataclasses.asdict(options.nccl),
        )
        self._serve(root, settings)
        cloudpickle = importlib.util.find_spec("cloudpickle")
        env = {
            **os.environ,
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), "1"),
            "ELASTRAIN_WORKER_DIR": str(root),
            "ELASTRAIN_CHIEF": str(int(is_chief)),
            "ELASTRAIN_SEED": "1",
            "ELASTRAIN_OUTPUT_DIR": str(root / "output"),
            "ELASTRAIN_RESIZE": "live",
            "PYTHONHASHSEED": "1",
            "ELASTRAIN_PACKAGES_DIR": str(Path(cloudpickle.origin or "").parents[1]) if cloudpickle else "",
            "PYTHONPATH": os.pathsep.join(
                [str(Path(hook.__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
            ),
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "PYTHONUNBUFFERED": "1",
            "NCCL_HOSTID": str(worker),  # NCCL refuses two ranks on one card of one host
            "GATED_STEPS": " ".join(map(str, self._actions)),
            **options.env,
        }
        with (self._folder / "log").open("ab") as log:
            self.processes[worker] = subprocess.Popen(
                [options.python, "-P", *arguments],
                cwd=root / "work",
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return worker

    def _serve(self, root: Path, settings: Settings) -> None:
        job = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                if self.rfile.readline().strip().decode() != settings.secret:
                    return
                request = json.loads(self.rfile.readline())
                name, fields = request["call"], request["fields"]
                for digest, size in fields["blobs"] if name == "WriteBlobs" else ():
                    job.blobs[digest] = self.rfile.read(size)
                for digest in fields["digests"] if name == "ReadBlobs" else ():
                    self._send({"bytes": len(job.blobs[digest]), "last": True}, job.blobs[digest])
                self._send({"result": vars(settings) if name == "GetSettings" else job._answer(name, fields)})

            def _send(self, line: Any, content: bytes = b"") -> None:
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(json.dumps(line).encode() + b"\n" + content)

        folder = os.open(root, os.O_PATH)
        server = socketserver.ThreadingUnixStreamServer(f"/proc/self/fd/{folder}/{SOCKET}", Handler)
        os.close(folder)
        server.daemon_threads = True
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()

    def _answer(self, name: str, fields: dict[str, Any]) -> Any:
        if name == "Gate":
            try:
                self._actions.pop(fields["step"], lambda job: None)(self)
            except Exception as error:
                self._failure = error
        with self._changed:
            match name:
                case "FindMissingBlobs":
                    return [each for each in fields["digests"] if each not in self.blobs]
                case "CreateCheckpoint":
                    self.checkpoints = [fields["checkpoint"], *self.checkpoints[:1]]
                case "HoldJob" | "DeclineToJoin":
                    self.held = fields.get("reason", "")
                case "ReportProgress":
                    self.report = fields
                    self.resizes += fields["resizes"]
            self._changed.notify_all()
        idle = {"pause_requested": False, "is_ending": False, "data_workers": 0, "wanted_workers": 1}
        address = self.report.get("chief_address", "")
        return idle | {
            "checkpoints": self.checkpoints,
            "may_resume_inexact": self.may_resume_inexact,
            "chief_address": address,
        }
