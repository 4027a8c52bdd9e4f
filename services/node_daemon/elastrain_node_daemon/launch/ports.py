"""Free ports for the workers of a restart-mode job."""

import random
import socket

_RANGE = range(20000, 32000)  # below the ports that the kernel hands out, so that none is taken meanwhile


def free_ports(host: str, count: int) -> list[int]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports: list[int] = []
    for port in random.SystemRandom().sample(_RANGE, 1000):
        with socket.socket(family) as probe:
            try:
                probe.bind((host, port))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError(0, f"no port is free on {host}")
