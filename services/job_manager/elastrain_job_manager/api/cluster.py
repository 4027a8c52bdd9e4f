"""ClusterService."""

import math
from collections.abc import Callable
from dataclasses import replace

from elastrain.base.errors import ConflictError, InvalidInputError, NotFoundError
from elastrain.base.periods import Period
from elastrain.base.rpc import tls
from elastrain.base.version import __version__
from elastrain.v1 import cluster_service_pb2 as pb
from elastrain.v1.cluster_pb2 import Cluster, Node, User
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.api import names
from elastrain_job_manager.auth.access import Access, Caller, hash_token
from elastrain_job_manager.domain import budgets, views
from elastrain_job_manager.domain.records import NodeRecord, UserRecord
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.loops import budgeting
from elastrain_job_manager.loops.upkeep import lose_workers
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.bus import Bus, NatsBus
from elastrain_kit.cluster_tokens import new_token

FIRST_ADMIN = "admin"


class ClusterApi:
    def __init__(self, database: Database, access: Access, samples: Samples, bus: Bus) -> None:
        self._database = database
        self._access = access
        self._samples = samples
        self._bus = bus
        self.dashboard_port = 0

    async def ensure_first_admin(self) -> None:
        def ensure(tx: Transaction) -> None:
            admin = tx.user(FIRST_ADMIN) or UserRecord(FIRST_ADMIN, True, None, 1.0, None)
            tx.save_user(replace(admin, token_hash=hash_token(tls.secret_of(self._access.tokens.admin))))

        await self._database.write(ensure)

    async def GetCluster(self, request: pb.GetClusterRequest, caller: Caller) -> Cluster:
        return await self._database.read(
            lambda tx: Cluster(
                version=__version__,
                user=views.user(_existing(tx, caller.name)),
                uses_nats=isinstance(self._bus, NatsBus),
                nats_connected=self._bus.is_connected,
                dashboard_port=self.dashboard_port,
                unpublished_events=tx.count_unpublished_events(),
            )
        )

    async def ListNodes(self, request: pb.ListNodesRequest, caller: Caller) -> pb.ListNodesResponse:
        holding = [job for job in await self._database.scheduled_jobs() if job.everyone]
        everything = await self._database.read(
            lambda tx: views.nodes_with_grants(tx.nodes(), holding, self._samples)
        )
        rest = [node for node in everything if node.id > request.page_token]
        nodes, token = names.page(rest, names.page_size(request.page_size), lambda node: node.id)
        return pb.ListNodesResponse(nodes=nodes, next_page_token=token)

    async def DrainNode(self, request: pb.DrainNodeRequest, caller: Caller) -> Node:
        reason = names.printable(request.reason.strip(), "reason")
        return await self._database.write(lambda tx: _set_draining(tx, request.name, True, caller, reason))

    async def UndrainNode(self, request: pb.UndrainNodeRequest, caller: Caller) -> Node:
        return await self._database.write(lambda tx: _set_draining(tx, request.name, False, caller))

    async def RemoveNode(self, request: pb.RemoveNodeRequest, caller: Caller) -> pb.RemoveNodeResponse:
        def remove(tx: Transaction) -> None:
            node = _existing_node(tx, request.name)
            if node.online:  # its daemon would only join again
                raise ConflictError(
                    f"{node.name} is online. Drain it, stop its daemon, and remove it once it shows as lost."
                )
            lose_workers(tx, node.name)
            tx.save_node(replace(node, removed=True))
            tx.add_event(Event.TYPE_NODE_CHANGED, f"{caller.name} removed {node.name}.")

        await self._database.write(remove)
        return pb.RemoveNodeResponse()

    async def GetJoinToken(self, request: pb.GetJoinTokenRequest, caller: Caller) -> pb.JoinToken:
        return pb.JoinToken(token=self._access.tokens.join)

    async def ListUsers(self, request: pb.ListUsersRequest, caller: Caller) -> pb.ListUsersResponse:
        rest = [
            user for user in await self._database.read(Transaction.users) if user.name > request.page_token
        ]
        users, token = names.page(rest, names.page_size(request.page_size), lambda user: user.name)
        return pb.ListUsersResponse(users=map(views.user, users), next_page_token=token)

    async def CreateUser(self, request: pb.CreateUserRequest, caller: Caller) -> User:
        name, token = names.checked_name(request.user_id, "user"), new_token()
        record = UserRecord(
            name,
            request.user.admin,
            _quota(request.user),
            _weight(request.user),
            hash_token(token),
            expires_at=_expiry(request.user),
        )
        record = _with_budget(record, request.user)

        def create(tx: Transaction) -> UserRecord:
            if (
                (existing := tx.user(name))
                and existing.token_hash
                and (existing.expires_at or math.inf) > tx.now
            ):
                raise ConflictError(f"The user {name} exists. For a new token, revoke and add them again.")
            tx.save_user(counted := budgeting.counted(tx, record))
            tx.add_event(Event.TYPE_USER_CHANGED, f"{caller.name} added the user {name}.")
            return counted

        user = views.user(await self._database.write(create))
        user.token = self._access.pinned(token)
        return user

    async def UpdateUser(self, request: pb.UpdateUserRequest, caller: Caller) -> User:
        paths = set(request.update_mask.paths)
        if not paths or paths - {"quota", "weight", "admin", "expire_time", "budget"}:
            raise InvalidInputError(
                'update_mask must name some of "quota", "weight", "admin", "expire_time" and "budget".'
            )

        def update(user: UserRecord) -> UserRecord:
            if "expire_time" in paths and user.name == FIRST_ADMIN:
                raise ConflictError(
                    "The first admin's token cannot expire, or nobody might be left to renew it."
                )
            if "admin" in paths and user.name == FIRST_ADMIN and not request.user.admin:
                raise ConflictError("The first admin stays one, or nobody might be left to make another.")
            return replace(
                _with_budget(user, request.user) if "budget" in paths else user,
                admin=request.user.admin if "admin" in paths else user.admin,
                quota=_quota(request.user) if "quota" in paths else user.quota,
                weight=_weight(request.user) if "weight" in paths else user.weight,
                expires_at=_expiry(request.user) if "expire_time" in paths else user.expires_at,
            )

        role = "made an admin of" if request.user.admin else "took an admin's rights from"
        deed = role if "admin" in paths else "changed"
        return await self._change(request.user.name, update, f"{caller.name} {deed}")

    async def RevokeUser(self, request: pb.RevokeUserRequest, caller: Caller) -> User:
        if request.name.removeprefix("users/") == FIRST_ADMIN:
            raise ConflictError(
                "The first admin cannot be revoked. To change its token, set ELASTRAIN_ADMIN_TOKEN and "
                "restart the job manager."
            )
        return await self._change(
            request.name, lambda user: replace(user, token_hash=None), f"{caller.name} revoked"
        )

    async def _change(self, name: str, change: Callable[[UserRecord], UserRecord], deed: str) -> User:
        def run(tx: Transaction) -> UserRecord:
            before = _existing(tx, name.removeprefix("users/"))
            user = budgeting.counted(tx, change(before))
            tx.save_user(user)
            tx.add_event(Event.TYPE_USER_CHANGED, f"{deed} the user {user.name}.")
            if (warning := budgets.warning(user)) not in ("", budgets.warning(before)):
                tx.add_event(Event.TYPE_USER_CHANGED, warning)
            return user

        return views.user(await self._database.write(run))


def _set_draining(tx: Transaction, name: str, draining: bool, caller: Caller, reason: str = "") -> Node:
    node = _existing_node(tx, name)
    reason = reason or node.drain_reason if draining else ""
    if (node.draining, node.drain_reason) != (draining, reason):
        tx.save_node(node := replace(node, draining=draining, drain_reason=reason))
        deed = f"{caller.name} {'drained' if draining else 'undrained'} {node.name}"
        tx.add_event(Event.TYPE_NODE_CHANGED, f"{deed}: {reason}" if reason else f"{deed}.")
    return views.nodes_with_grants([node], tx.jobs_on(node.name), Samples())[0]


def _existing_node(tx: Transaction, name: str) -> NodeRecord:
    node = tx.node(name := name.removeprefix("nodes/"))
    if node is None or (node.leased and node.draining and not node.online):
        raise NotFoundError(f'There is no node "{name[:80]}". `elastrain nodes` lists them.')
    return node


def _existing(tx: Transaction, name: str) -> UserRecord:
    user = tx.user(name)
    if user is None:
        raise NotFoundError(f'There is no user "{name[:80]}".')
    return user


def _quota(user: User) -> int | None:
    if user.quota < 0:
        raise InvalidInputError(f"quota: {user.quota} is negative.")
    return user.quota if user.HasField("quota") else None


def _with_budget(record: UserRecord, user: User) -> UserRecord:
    if not user.HasField("budget"):
        return replace(record, budget_hours=None, budget_period="")
    if not 0 <= user.budget.gpu_hours <= 1e9:
        raise InvalidInputError(f"gpu_hours: {user.budget.gpu_hours:g} is not from 0 to a billion.")
    if user.budget.period not in (Period.DAY, Period.WEEK, Period.MONTH):
        raise InvalidInputError(f'period: "{user.budget.period[:40]}" is none of day, week and month.')
    return replace(record, budget_hours=user.budget.gpu_hours, budget_period=user.budget.period)


def _expiry(user: User) -> float | None:
    return user.expire_time.ToMilliseconds() / 1000 if user.HasField("expire_time") else None


def _weight(user: User) -> float:
    weight = user.weight if user.HasField("weight") else 1.0
    if not 0.001 <= weight <= 1000:
        raise InvalidInputError(f"weight: {weight:g} is out of range. It must be from 0.001 to 1000.")
    return weight
