"""The calls of a Client about nodes."""

import time

from elastrain.base.errors import ConflictError
from elastrain.base.job_status import NodeStatus, node_status
from elastrain.sdk.session import Session
from elastrain.v1 import cluster_service_pb2


class NodeCalls:
    _session: Session

    def nodes(self) -> list[NodeStatus]:
        pages = self._session.pages(self._session.cluster.ListNodes, cluster_service_pb2.ListNodesRequest())
        return [node_status(node) for page in pages for node in page.nodes]

    def drain(self, node: str, *, reason: str = "") -> NodeStatus:
        """Start no more workers on the node, and move off it those jobs that lose no work by that."""
        request = cluster_service_pb2.DrainNodeRequest(name=f"nodes/{node}", reason=reason)
        return node_status(self._session.call(self._session.cluster.DrainNode, request))

    def wait_until_drained(self, node: str, timeout: float | None = None) -> NodeStatus:
        """Until no worker is left on it, frozen or not. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            status = next((each for each in self.nodes() if each.name == node), None)
            if status is None or not status.draining:
                raise ConflictError(f"{node} is not draining, or no longer.")
            if not (status.booked_cpus or status.frozen_jobs):
                return status
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{node} is still draining.")
            time.sleep(min(0.5, max(deadline - time.monotonic(), 0)))

    def remove_node(self, node: str) -> None:
        """Forget a node whose daemon has stopped. Its hours stay in the usage."""
        self._session.call(
            self._session.cluster.RemoveNode, cluster_service_pb2.RemoveNodeRequest(name=f"nodes/{node}")
        )

    def undrain(self, node: str) -> NodeStatus:
        request = cluster_service_pb2.UndrainNodeRequest(name=f"nodes/{node}")
        return node_status(self._session.call(self._session.cluster.UndrainNode, request))

    def join_token(self) -> str:
        return self._session.call(
            self._session.cluster.GetJoinToken, cluster_service_pb2.GetJoinTokenRequest()
        ).token
