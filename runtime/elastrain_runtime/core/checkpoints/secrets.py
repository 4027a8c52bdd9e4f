"""Keeps a job's secrets out of its checkpoints. The resumed job has them in its environment again."""

import os
import re
from collections.abc import Iterable

_STAND_IN = re.compile("\0secret (\\w+)\0")


class Secrets:
    def __init__(self, names: Iterable[str]) -> None:
        self._values = {name: os.environ[name] for name in names if os.getenv(name)}

    def hidden_in(self, text: str) -> str:
        for name, value in self._values.items():
            text = text.replace(value, f"\0secret {name}\0")
        return text

    def shown_in(self, text: str) -> str:
        return _STAND_IN.sub(lambda found: self._values.get(found[1], ""), text)
