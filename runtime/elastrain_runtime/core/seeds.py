"""Numbers that depend on a seed and a position, and on nothing else."""

import hashlib


def derive(*position: object) -> int:
    """62 bits from a position such as `(seed, "part", step, part)`."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=8).digest(), "little") >> 2
