"""Joins the caller's streams to a shell or a command in a job.

Each end keeps what it has sent until the other has it. So when a shell's connection drops, a new one goes on
at the very byte, both ways.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Sequence

from elastrain.base.errors import ElastrainError, UnavailableError
from elastrain.base.printable import plain
from elastrain.sdk.session import Session
from elastrain.sdk.tunnels.streams import Escape, Streams
from elastrain.sdk.tunnels.tunnel import CHUNK_BYTES, Tunnel
from elastrain.v1 import tunnel_service_pb2 as pb

_WINDOW_BYTES = 1024**2
_LOOK_SECONDS = 0.1
_RETRY_SECONDS = 0.3


class Conversation:
    def __init__(self, session: Session, job_name: str, streams: Streams) -> None:
        self._session, self._job_name, self._streams = session, job_name, streams
        self._changed = threading.Condition()
        self._tunnel: Tunnel | None = None
        self._is_open = False
        self._untaken, self._taken_bytes, self._input_has_ended = bytearray(), 0, False
        self._is_over = threading.Event()
        self._failure: OSError | None = None
        self._typist: threading.Thread | None = None
        self._modes = contextlib.ExitStack()
        self._is_lost = False
        self.received_bytes: int | None = None

    def run_command(self, argv: Sequence[str], rank: int) -> int:
        command = pb.Command(argv=argv, terminal=self._streams.terminal())
        with self._modes:
            self._modes.callback(self._is_over.set)
            code = self._converse(pb.TunnelStart(name=self._job_name, rank=rank, command=command))
        assert code is not None
        return code

    def join_shell(self, retry_seconds: float) -> int | None:
        """None if the caller has left it, by typing `~d`."""
        caller_id, deadline = os.urandom(16).hex(), 0.0
        with self._modes:
            self._modes.callback(self._is_over.set)
            while not self._is_over.is_set():
                shell = pb.Attachment(
                    terminal=self._streams.terminal(), caller_id=caller_id, received_bytes=self.received_bytes
                )
                try:
                    return self._converse(pb.TunnelStart(name=self._job_name, shell=shell))
                except UnavailableError as error:
                    if not self._is_lost:
                        self._is_lost, deadline = True, time.monotonic() + retry_seconds
                        self._tell(f"{error} The shell goes on. Trying to reach it again.")
                    if time.monotonic() > deadline:
                        raise
                    self._is_over.wait(_RETRY_SECONDS)
        return None

    def _converse(self, start: pb.TunnelStart) -> int | None:
        """In a thread, since an exception from a signal handler can leave gRPC's locks held for good."""
        endings: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()

        def run() -> None:
            try:
                endings.put(self._take_replies(start))
            except Exception as error:
                endings.put(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            while True:
                with contextlib.suppress(queue.Empty):  # a signal to another thread ends no wait of this one
                    ending = endings.get(timeout=_LOOK_SECONDS)
                    break
        except BaseException:
            threading.Thread(target=self._leave, daemon=True).start()
            raise
        if isinstance(ending, Exception):
            raise ending
        return ending

    def _take_replies(self, start: pb.TunnelStart) -> int | None:
        with Tunnel(self._session.connection, start) as tunnel:
            self._tunnel = tunnel
            if self._is_over.is_set():
                return None
            try:
                for reply in tunnel.replies:
                    if reply.HasField("exit_code"):
                        tunnel.finish()  # so that the shell knows that nothing is missing
                        return int(reply.exit_code)
                    self._take(reply, tunnel, is_shell=start.HasField("shell"))
                raise UnavailableError("The connection was closed.")
            except ElastrainError:
                if self._failure:
                    raise self._failure from None
                if self._is_over.is_set():
                    return None
                raise
            finally:
                self._is_open = False

    def _take(self, reply: pb.OpenTunnelResponse, tunnel: Tunnel, *, is_shell: bool) -> None:
        match reply.WhichOneof("message"):
            case "opened":
                self._begin(reply.opened, tunnel, is_shell=is_shell)
            case "data" | "error_data":
                self._streams.write(data := reply.data or reply.error_data, is_error=not reply.data)
                self.received_bytes = (self.received_bytes or 0) + len(data)
                if is_shell:
                    tunnel.send(received_bytes=self.received_bytes)
            case "taken_bytes":
                self._forget_input_before(reply.taken_bytes)
            case "notice":
                self._tell(reply.notice)

    def _begin(self, opened: pb.TunnelOpened, tunnel: Tunnel, *, is_shell: bool) -> None:
        if self._is_lost:
            self._is_lost = False
            self._tell("The connection is back.")
        if self.received_bytes not in (None, opened.output_offset_bytes):
            if not opened.has_terminal:
                raise ElastrainError("Some of the shell's output is missing here. `elastrain logs` has it.")
            self._tell("It has printed much meanwhile. `elastrain logs` has what is left out here.")
        self.received_bytes = opened.output_offset_bytes
        with self._changed:
            self._forget_input_before(opened.input_offset_bytes)
            for start in range(0, len(self._untaken), CHUNK_BYTES):
                tunnel.send(data=bytes(self._untaken[start : start + CHUNK_BYTES]))
            if self._input_has_ended and not opened.has_terminal:  # a terminal's end is a key, typed once
                tunnel.send(end_of_input=True)
            self._is_open = True
        if self._typist is None:
            is_raw = opened.has_terminal and self._streams.is_terminal
            if is_raw:
                self._modes.enter_context(self._streams.raw())
            escape = Escape() if is_raw and is_shell else None
            self._typist = threading.Thread(target=self._pass_on_input, args=[escape], daemon=True)
            self._typist.start()

    def _forget_input_before(self, offset: int) -> None:
        with self._changed:
            del self._untaken[: max(offset - self._taken_bytes, 0)]
            self._taken_bytes = max(offset, self._taken_bytes)
            self._changed.notify()

    def _pass_on_input(self, escape: Escape | None) -> None:
        try:
            size = self._streams.terminal()
            while not (self._is_over.is_set() or self._input_has_ended):
                if size != (size := self._streams.terminal()):
                    self._send(resize=size)
                if self._has_room() and self._streams.has_input(_LOOK_SECONDS) and not self._is_over.is_set():
                    self._type(self._streams.read(), escape)
        except OSError as error:  # to end the input here would pass a part for the whole
            self._failure = error
            self._leave()

    def _has_room(self) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: len(self._untaken) + CHUNK_BYTES <= _WINDOW_BYTES, _LOOK_SECONDS
            )

    def _type(self, data: bytes, escape: Escape | None) -> None:
        if escape and not data:  # the terminal has hung up, and the shell is to outlive that
            return self._leave()
        with self._changed:
            if not data:
                self._input_has_ended = True
                self._send(end_of_input=True)
            elif data := escape.filter(data) if escape else data:
                self._untaken += data
                self._send(data=data)
        if escape and escape.was_typed:
            self._leave()

    def _send(self, **fields: object) -> None:
        if self._tunnel and self._is_open:
            self._tunnel.send(**fields)

    def _leave(self) -> None:
        self._is_over.set()
        if self._tunnel:
            self._tunnel.close()

    def _tell(self, sentence: str) -> None:
        if line := self._streams.on_its_own_line(plain(sentence)):
            self._streams.write(line.encode())
        else:
            self._session.remark(sentence)
