"""What the full install adds to the client. It offers each thing by an entry point, so no import goes up."""

from typing import Any

from elastrain.base.errors import ElastrainError

_GROUP = "elastrain.full_install"


def find(name: str) -> Any:
    """None where only the client is installed."""
    from importlib.metadata import entry_points

    return next((entry.load() for entry in entry_points(group=_GROUP, name=name)), None)


def require(name: str, purpose: str, or_else: str = "") -> Any:
    if (found := find(name)) is None:
        raise ElastrainError(
            f"{purpose} needs the full install, and this is only the client. Run `pip install .` in a clone "
            f"of Elastrain, on Linux{f', or {or_else}' if or_else else ''}."
        )
    return found
