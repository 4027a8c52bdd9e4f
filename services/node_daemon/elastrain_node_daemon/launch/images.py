"""Gets a worker its image: what the tag names at the job's first start, and the same ever after."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from elastrain.base import images
from elastrain.base.errors import ElastrainError
from elastrain.v1.job_pb2 import Image
from elastrain.v1.node_service_pb2 import Assignment, FoundImage, ReportWorkerRequest
from elastrain_node_daemon.launch.engine import Engine
from elastrain_node_daemon.launch.launcher import Report
from elastrain_node_daemon.launch.pulling import pull


class ImageError(ElastrainError):
    """The image cannot be had."""


class LocalImage(NamedTuple):
    image: Image
    variables: dict[str, str]
    remark: str = ""
    """For the job's log."""


@dataclass(frozen=True)
class ImageFetcher:
    engine: Engine
    assignment: Assignment
    should_stop: Callable[[], bool]
    report: Report

    def fetch(self) -> LocalImage:
        assignment, lost = self.assignment, None
        if assignment.HasField("image"):
            try:
                return self._pinned(assignment.image)
            except ImageError:
                if self.should_stop() or not assignment.may_resume_inexact:
                    raise
                lost = assignment.image
        found = self._latest()
        chosen = self.report(ReportWorkerRequest(found_image=FoundImage(image=found.image, replaces=lost)))
        return found if chosen.image == found.image else self._pinned(chosen.image)

    @property
    def _name(self) -> str:
        return self.assignment.spec.image

    def _pinned(self, image: Image) -> LocalImage:
        if found := self._look_up(image.id) or self._look_up(image.digest):
            return found
        if _was_built_on_a_node(image):
            raise ImageError(
                f"Its image, {self._name} as it first ran, is in no registry and not on this node."
            )
        return self._pull(image.digest)

    def _latest(self) -> LocalImage:
        """The registry is asked even if the node has a copy, since a tag may have been pushed again."""
        copy = self._look_up(self._name)
        if copy and ("@" in self._name or _was_built_on_a_node(copy.image)):
            return copy
        if self._name.startswith("localhost/"):
            raise ImageError(f"The image {self._name} is not on this node.")
        try:
            return self._pull(self._name)
        except ImageError as error:
            if not copy or self.should_stop():
                raise
            return copy._replace(remark=f"This node's earlier copy is used. {error}")

    def _pull(self, name: str) -> LocalImage:
        def tell(progress: str) -> None:
            self.report(ReportWorkerRequest(pull_progress=progress))

        try:
            pull(self.engine, images.in_full(name), self.should_stop, tell)
        except ElastrainError as error:
            raise ImageError(f"The image {name} could not be pulled: {error}") from None
        if not (found := self._look_up(images.in_full(name))):
            raise ImageError(f"The image {name} was pulled, and then {self.engine.name} did not have it.")
        return found

    def _look_up(self, name: str) -> LocalImage | None:
        try:
            (facts,) = json.loads(self.engine.ask("image", "inspect", "--", name)) if name else [None]
        except ElastrainError:
            return None
        if not facts:
            return None
        # An image may have several names. Podman calls one that it has built localhost/NAME.
        own = {images.repository_of(each) for each in (self._name, f"localhost/{self._name}")}
        digests = sorted(each for each in facts.get("RepoDigests") or [] if images.repository_of(each) in own)
        variables = (each.partition("=") for each in (facts.get("Config") or {}).get("Env") or [])
        image = Image(digest=images.in_full(digests[0]) if digests else "", id=facts["Id"])
        return LocalImage(image, {name: value for name, _, value in variables})


def _was_built_on_a_node(image: Image) -> bool:
    return not image.digest or image.digest.startswith("localhost/")
