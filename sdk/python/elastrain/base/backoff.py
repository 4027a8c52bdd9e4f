"""How long to wait between tries."""

import random
from collections.abc import Iterator

_jitter = random.SystemRandom()  # a job may have seeded the global generator


def delays(first_seconds: float, longest_seconds: float) -> Iterator[float]:
    """Each is twice the last, less a random part, so that callers that failed together do not stay so."""
    while True:
        yield first_seconds * _jitter.uniform(0.5, 1.0)
        first_seconds = min(first_seconds * 2, longest_seconds)
