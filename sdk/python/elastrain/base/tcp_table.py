"""This machine's TCP sockets, with their accounts. psutil leaves those out. Only Linux has the table."""

import contextlib
import ipaddress
import struct
from pathlib import Path
from typing import NamedTuple

_LISTEN = "0A"


class TcpSocket(NamedTuple):
    local: tuple[str, int]
    remote: tuple[str, int]
    is_listening: bool
    account: int
    inode: int


def tcp_sockets() -> list[TcpSocket]:
    rows = []
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError):
            rows += [line.split() for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return [
        TcpSocket(_address(row[1]), _address(row[2]), row[3] == _LISTEN, int(row[7]), int(row[9]))
        for row in rows
    ]


def _address(text: str) -> tuple[str, int]:
    """The host is in words of four bytes, each in this machine's order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)
