"""A port of this machine that leads to a port of a job."""

import contextlib
import os
import socket
import struct
import threading
from typing import Self

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain.base.tcp_table import tcp_sockets
from elastrain.sdk.session import Session
from elastrain.sdk.tunnels.tunnel import CHUNK_BYTES, Tunnel
from elastrain.v1.tunnel_service_pb2 import TunnelStart

_HOST = "127.0.0.1"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Forward:
    """A port on 127.0.0.1 that leads into a job, until it is closed. Get one from `Job.forward`."""

    def __init__(self, session: Session, start: TunnelStart, local_port: int | None) -> None:
        self._session, self._start = session, start
        self._server = _listen(start.port, local_port)
        self._tunnels: set[Tunnel] = set()
        self._is_closed = False
        self._port = int(self._server.getsockname()[1])
        threading.Thread(target=self._accept, name="forward", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def port(self) -> int:
        """The local one."""
        return self._port

    def close(self) -> None:
        self._is_closed = True
        with self._server, contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        for tunnel in list(self._tunnels):
            tunnel.close()

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                threading.Thread(target=self._carry, args=[self._server.accept()[0]], daemon=True).start()
            except (OSError, RuntimeError):  # it is closed, or out of descriptors or threads for now
                threading.Event().wait(0.1)

    def _carry(self, local: socket.socket) -> None:
        with local:
            try:
                _require_own_account(local)
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with Tunnel(self._session.connection, self._start) as tunnel:
                    self._tunnels.add(tunnel)
                    try:
                        _pass_on_both_ways(local, tunnel)
                    finally:
                        self._tunnels.discard(tunnel)
            except (ElastrainError, OSError, ValueError) as error:  # gRPC's, once the client is closed
                if isinstance(error, ElastrainError) and not self._is_closed:
                    self._session.remark(f"A connection failed. {error}")
                with contextlib.suppress(OSError):  # so that a part does not pass for the whole
                    local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                    local.shutdown(socket.SHUT_RD)


def _listen(port: int, asked: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, port if asked is None else asked))
    except OSError as error:
        if asked is not None:
            raise InvalidInputError(
                f"Port {asked} of this machine: {os.strerror(error.errno or 0)}."
            ) from None
        return socket.create_server((_HOST, 0))


def _require_own_account(local: socket.socket) -> None:
    """A login node's other users can reach its loopback too."""
    if not (table := tcp_sockets()):
        return
    its_end = local.getpeername(), local.getsockname()
    accounts = {each.account for each in table if (each.local, each.remote) == its_end and each.inode}
    if accounts != {os.geteuid()}:
        raise ElastrainError("It was not from this account.") if accounts else ConnectionResetError()


def _pass_on_both_ways(local: socket.socket, tunnel: Tunnel) -> None:
    was_reset = threading.Event()

    def pass_on_input() -> None:
        try:
            while data := local.recv(CHUNK_BYTES):
                if not tunnel.send_at_its_pace(data):
                    return
            tunnel.send(end_of_input=True)
        except OSError:
            was_reset.set()
            tunnel.close()

    def finish() -> None:
        sending.join()
        tunnel.end_requests()

    sending = threading.Thread(target=pass_on_input, daemon=True)
    try:
        next(tunnel.replies, None)
        sending.start()
        for reply in tunnel.replies:
            if reply.end_of_output:
                local.shutdown(socket.SHUT_WR)
                threading.Thread(target=finish, daemon=True).start()
            else:
                local.sendall(reply.data)
    except ElastrainError:
        if not was_reset.is_set():
            raise
