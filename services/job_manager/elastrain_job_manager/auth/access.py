"""Who is calling, and which calls are open to them. Whose job it is, each call checks for itself."""

import asyncio
import contextlib
import hashlib
import hmac
import math
import re
import time
from dataclasses import dataclass
from enum import Enum

from elastrain.base.errors import AuthenticationError, PermissionDeniedError, UnavailableError
from elastrain.base.rpc import tls
from elastrain_job_manager.auth.limits import CallRate
from elastrain_job_manager.domain.records import JobRecord, UserRecord
from elastrain_job_manager.store import leases
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.topics import IDENTITIES_TOPIC
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.bus import in_background
from elastrain_kit.cluster_tokens import ClusterTokens


class Kind(Enum):
    USER = "a user's token"
    ADMIN = "an admin's token"
    JOINER = "the join token"
    NODE = "a node's token"
    WORKER = "a worker's token"
    SERVICE = "the service token"
    VISITOR = "a notebook's ticket"


@dataclass(frozen=True)
class Caller:
    kind: Kind
    name: str = ""
    """The user's or the node's. With a lease's token, the one name that may join."""
    worker_id: int = 0
    job_id: int = 0
    expires_at: float | None = None

    def owns(self, job: JobRecord) -> bool:
        return self.kind is Kind.ADMIN or (self.kind is Kind.USER and self.name == job.user)

    def require_owner(self, job: JobRecord) -> None:
        if not self.owns(job):
            raise PermissionDeniedError(f"Job {job.id} belongs to {job.user}.")

    def require_may_join_as(self, node: str) -> None:
        if self.name not in ("", node):
            raise PermissionDeniedError(f"This token is for one leased VM. Join with --name {self.name}.")


_PEOPLE = (Kind.USER, Kind.ADMIN)

_RECHECK_SECONDS = 30.0  # a worker's end, and a clock that jumps, wake nobody

# By method, or else by service.
_OPEN_TO: dict[str, tuple[Kind, ...]] = {
    "JobService": _PEOPLE,
    "BlobService": (*_PEOPLE, Kind.NODE, Kind.WORKER),
    "ClusterService": (Kind.ADMIN,),
    "ClusterService.GetCluster": _PEOPLE,
    "ClusterService.ListNodes": _PEOPLE,
    "ClusterService.ListUsers": _PEOPLE,
    "NodeService": (Kind.NODE,),
    "NodeService.RegisterNode": (Kind.JOINER,),
    "WorkerService": (Kind.WORKER,),
    "SchedulingService": (Kind.SERVICE,),
    "LeaseService": (Kind.ADMIN, Kind.SERVICE),
    "LeaseService.ListWaitingJobs": (*_PEOPLE, Kind.SERVICE),
    "HistoryService": _PEOPLE,
    "TunnelService": _PEOPLE,
    "NodeTunnelService": (Kind.NODE,),
    "Notebook": (Kind.VISITOR,),
    "Metrics": (*_PEOPLE, Kind.SERVICE),
}


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Access:
    """Users' tokens are random and stored hashed. Those of nodes, leases and workers are only signed."""

    def __init__(self, database: Database, tokens: ClusterTokens, signing_key: str, rate: CallRate) -> None:
        self._database = database
        self._signing_key = signing_key.encode()
        self._rate = rate
        self._known: dict[str, tuple[int, Caller]] = {}
        self._authority = tls.authority_in(tokens.join)
        self.tokens = tokens
        self.cluster_id = self._sign("cluster")[:16]

    def pinned(self, secret: str) -> str:
        return tls.pinned(secret, self._authority)

    def node_token(self, name: str, instance_id: str) -> str:
        return self.pinned(f"node:{name}:{self._sign(f'node:{name}:{instance_id}')}")

    def worker_token(self, worker_id: int) -> str:
        return self.pinned(f"worker:{worker_id}:{self._sign(f'worker:{worker_id}')}")

    def lease_token(self, lease_id: str) -> str:
        return self.pinned(f"lease:{lease_id}:{self._sign(f'lease:{lease_id}')}")

    def notebook_ticket(self, user: UserRecord, job_id: int, until: int = 0) -> str:
        """It opens one notebook, while the user's present token would. 0 sets no other end."""
        subject = f"notebook:{job_id}:{user.name}:{until}"
        return f"{subject}:{self._sign(f'{subject}:{user.token_hash}')}"

    def group_secret(self, job_id: int) -> str:
        return self._sign(f"group:{job_id}")

    async def guard(self, method: str, token: str) -> Caller:
        if not token:
            raise AuthenticationError(
                "This call needs a token. Use `elastrain login`, or set ELASTRAIN_TOKEN."
            )
        caller = await self._valid_caller(token)
        service_and_method = method.removeprefix("elastrain.v1.")
        allowed = _OPEN_TO.get(service_and_method) or _OPEN_TO[service_and_method.split(".")[0]]
        if caller.kind not in allowed:
            raise PermissionDeniedError(f"This needs {allowed[0].value}, not {caller.kind.value}.")
        if caller.kind is Kind.USER and (delay := self._rate.delay_for(caller.name, time.monotonic())):
            await asyncio.sleep(delay)
        return caller

    def while_valid(self, token: str) -> contextlib.AbstractAsyncContextManager[None]:
        """For a stream: the block ends with an AuthenticationError once the token is revoked or expires."""
        return in_background(self._raise_once_invalid(token))

    async def _raise_once_invalid(self, token: str) -> None:
        while True:
            with self._database.watching(IDENTITIES_TOPIC) as changed:
                try:
                    expires_at = (await self._valid_caller(token)).expires_at or math.inf
                    seconds = min(expires_at - time.time(), _RECHECK_SECONDS)
                except UnavailableError:
                    seconds = 1.0
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await changed.wait()

    async def _valid_caller(self, token: str) -> Caller:
        caller = await self._caller_with(tls.secret_of(token))
        if caller.expires_at is not None and caller.expires_at <= time.time():
            raise AuthenticationError(f"The token of {caller.name} has expired. An admin can renew it.")
        return caller

    async def _caller_with(self, secret: str) -> Caller:
        """Remembered until a user or a node changes. A worker is looked up each time, which fences it."""
        key, version = hash_token(secret), self._database.version_of(IDENTITIES_TOPIC)
        if (known := self._known.get(key)) and known[0] == version:
            return known[1]
        caller = await self._database.read(lambda tx: self._identify(tx, secret))
        if caller is None:
            self._known.pop(key, None)
            raise AuthenticationError("The token is unknown to this cluster, or has been revoked.")
        if caller.kind is not Kind.WORKER:
            self._known[key] = version, caller
        return caller

    def _identify(self, tx: Transaction, token: str) -> Caller | None:
        if _same(token, self.tokens.service):
            return Caller(Kind.SERVICE)
        if _same(token, self.tokens.join):
            return Caller(Kind.JOINER)
        match token.split(":"):
            case ["node", name, _]:
                node = tx.node(name)
                if node and _same(token, self.node_token(name, node.instance_id)):
                    return Caller(Kind.NODE, name) if not node.leased or leases.has_vm(tx, name) else None
            case ["lease", name, _]:
                if _same(token, self.lease_token(name)) and leases.has_vm(tx, name):
                    return Caller(Kind.JOINER, name)
            case ["worker", number, _] if number.isdecimal() and len(number) < 19:
                job_id = tx.job_id_of_worker(int(number))
                if job_id and _same(token, self.worker_token(int(number))):
                    return Caller(Kind.WORKER, worker_id=int(number), job_id=job_id)
            case ["notebook", job, name, until, _] if re.fullmatch(
                r"[0-9]{1,18}:[0-9]{1,18}", f"{job}:{until}"
            ):
                return self._visitor(tx, token, name, int(job), int(until))
        user = tx.user_with_token(hash_token(token))
        if user is None:
            return None
        return Caller(Kind.ADMIN if user.admin else Kind.USER, user.name, expires_at=user.expires_at)

    def _visitor(self, tx: Transaction, ticket: str, name: str, job_id: int, until: int) -> Caller | None:
        user = tx.user(name) if name.isprintable() else None
        if not (user and user.token_hash and _same(ticket, self.notebook_ticket(user, job_id, until))):
            return None
        if not (user.admin or tx.job(job_id).user == name):
            return None
        ends = [end for end in (until, user.expires_at) if end]
        return Caller(Kind.VISITOR, name, job_id=job_id, expires_at=min(ends, default=None))

    def _sign(self, subject: str) -> str:
        return hmac.new(self._signing_key, subject.encode(), "sha256").hexdigest()


def _same(secret: str, token: str) -> bool:
    return hmac.compare_digest(secret.encode(errors="replace"), tls.secret_of(token).encode())
