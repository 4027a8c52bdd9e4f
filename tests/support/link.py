"""A network link on loopback that can be cut."""

import contextlib
import socket
import threading


class Link:
    """Forwards to a port. While it is cut, nothing is refused or closed: bytes are held, and arrive late."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._whole = threading.Event()
        self._sockets = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._whole.set()
        _in_background(self._accept)
        return self

    def __exit__(self, *exception):
        self._whole.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @contextlib.contextmanager
    def cut(self):
        self._whole.clear()
        try:
            yield
        finally:
            self._whole.set()

    def drop(self):
        """Breaks the present connections, and what they held is lost. New ones work."""
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, near):
        self._whole.wait()
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._sockets += [near, far]
            back = _in_background(self._forward, far, near)
            self._forward(near, far)
            back.join()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._whole.wait()
                sink.sendall(data)
        self._whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
