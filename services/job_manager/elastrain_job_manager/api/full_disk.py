"""Nodes wait for a full disk to be cleared. People are told at once."""

import functools
import inspect
from pathlib import Path
from typing import Any

from elastrain.base.errors import ElastrainError, UnavailableError
from elastrain_job_manager.store.files import disk_space


class RefusingWhenFull:
    """An API whose outages, which clients retry, become plain errors while the disk of `folder` is full."""

    def __init__(self, api: object, folder: Path) -> None:
        self._api, self._folder = api, folder

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._api, name)

        @functools.wraps(method)
        async def call(request: object, caller: object) -> Any:
            try:
                return await method(request, caller)
            except UnavailableError:
                if disk_space.has_room(self._folder):
                    raise
                raise ElastrainError(disk_space.describe_full_disk("this change", self._folder)) from None

        return call if inspect.iscoroutinefunction(method) else method
