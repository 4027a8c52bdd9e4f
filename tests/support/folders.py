"""Searches a folder that a running cluster changes meanwhile.

`Path.rglob` raises if a folder goes while it is being searched, and `os.walk` passes over it.
"""

import os
from pathlib import Path


def paths_in(folder, pattern="*"):
    """All but folders, at any depth, whose paths end in the pattern."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.match(pattern)]


def files_in(folder, pattern="*"):
    return [path for path in paths_in(folder, pattern) if path.is_file()]
