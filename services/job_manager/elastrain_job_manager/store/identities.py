"""Users and nodes."""

from collections.abc import Collection, Iterable
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from elastrain.v1.cluster_pb2 import Node
from elastrain_job_manager.domain.records import (
    NodeRecord,
    UserRecord,
)
from elastrain_job_manager.store.queries import Queries
from elastrain_job_manager.store.schema import (
    nodes,
    users,
)
from elastrain_job_manager.store.topics import IDENTITIES_TOPIC


class IdentityQueries(Queries):
    def user(self, name: str) -> UserRecord | None:
        return next(iter(self._users(users.c.name == name)), None)

    def user_with_token(self, token_hash: str) -> UserRecord | None:
        return next(iter(self._users(users.c.token_hash == token_hash)), None)

    def save_recent_use(self, user: str, recent_devices: float) -> None:
        self.run(
            users.update().filter_by(name=user), {"recent_devices": recent_devices, "recent_at": self.now}
        )

    def users(self) -> list[UserRecord]:
        return self._users(sa.true())

    def save_user(self, user: UserRecord) -> None:
        self._upsert(users, asdict(user))

    def _users(self, condition: sa.ColumnElement[bool]) -> list[UserRecord]:
        return [UserRecord(**row._mapping) for row in _by_name(self.run(users.select().where(condition)))]

    def node(self, name: str) -> NodeRecord | None:
        return next(iter(self._nodes((nodes.c.name == name) & ~nodes.c.removed)), None)

    def nodes(self, names: Collection[str] | None = None) -> list[NodeRecord]:
        return self._nodes((sa.true() if names is None else nodes.c.name.in_(names)) & ~nodes.c.removed)

    def nodes_ever(self) -> list[NodeRecord]:
        """With those that have been removed."""
        return self._nodes(sa.true())

    def save_node(self, node: NodeRecord) -> None:
        self._upsert(nodes, vars(node) | {"devices": Node(devices=node.devices).SerializeToString()})

    def _nodes(self, condition: sa.ColumnElement[bool]) -> list[NodeRecord]:
        return [
            NodeRecord(**{**row._mapping, "devices": list(Node.FromString(row.devices).devices)})
            for row in _by_name(self.run(nodes.select().where(condition)))
        ]

    def _upsert(self, table: sa.Table, values: dict[str, Any]) -> None:
        self.topics.add(IDENTITIES_TOPIC)
        if not self.run(table.update().where(table.c.name == values["name"]), values).rowcount:
            self.run(table.insert(), values)


def _by_name(rows: Iterable[Any]) -> list[Any]:
    """Here, since a database sorts text by its own locale, and pages compare names in Python."""
    return sorted(rows, key=lambda row: row.name)
