"""A job's own packages."""

from collections.abc import Callable
from pathlib import Path


def environment_for(requirements: Path, cache: Path, should_stop: Callable[[], bool]) -> Path:
    """The folder of a virtual environment with these packages. Raises ElastrainError."""
    raise NotImplementedError
