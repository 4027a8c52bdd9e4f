"""The calls of a Client about users."""

import time
from dataclasses import dataclass, replace

from google.protobuf.timestamp_pb2 import Timestamp

from elastrain.base import job_spec
from elastrain.base.errors import InvalidInputError
from elastrain.sdk.session import Session
from elastrain.v1 import cluster_pb2, cluster_service_pb2


@dataclass(frozen=True)
class User:
    name: str
    admin: bool
    quota: int | None
    weight: float
    revoked: bool
    expires_at: str | None = None
    gpu_hours: float | None = None
    """The budget for each `budget_period`."""
    budget_period: str | None = None
    used_gpu_hours: float | None = None
    budget_renews_at: str | None = None
    budget_warning: str | None = None


class UserCalls:
    _session: Session

    def users(self) -> list[User]:
        pages = self._session.pages(self._session.cluster.ListUsers, cluster_service_pb2.ListUsersRequest())
        return [user_of(user) for page in pages for user in page.users]

    def add_user(
        self,
        name: str,
        *,
        quota: int | None = None,
        weight: float = 1.0,
        admin: bool = False,
        valid_seconds: float | None = None,
        gpu_hours: float | None = None,
        budget_period: str = "month",
    ) -> str:
        """Returns the new user's token, which cannot be read again."""
        user = cluster_pb2.User(
            quota=quota,
            weight=weight,
            admin=admin,
            expire_time=_after(valid_seconds),
            budget=_budget(gpu_hours, budget_period),
        )
        return self._session.cluster.CreateUser(
            cluster_service_pb2.CreateUserRequest(user_id=name, user=user)
        ).token

    def set_quota(self, name: str, quota: int | None) -> User:
        """None lifts the quota."""
        return self._update_user(cluster_pb2.User(name=f"users/{name}", quota=quota), "quota")

    def set_budget(self, name: str, gpu_hours: float | None, period: str = "month") -> User:
        """For each day, week or month. Once it is used up, the user's new jobs wait. None lifts it."""
        user = cluster_pb2.User(name=f"users/{name}", budget=_budget(gpu_hours, period))
        return self._update_user(user, "budget")

    def set_weight(self, name: str, weight: float) -> User:
        return self._update_user(cluster_pb2.User(name=f"users/{name}", weight=weight), "weight")

    def set_admin(self, name: str, admin: bool = True) -> User:
        return self._update_user(cluster_pb2.User(name=f"users/{name}", admin=admin), "admin")

    def set_expiry(self, name: str, valid_seconds: float | None) -> User:
        """From now. None makes the token last until it is revoked."""
        return self._update_user(
            cluster_pb2.User(name=f"users/{name}", expire_time=_after(valid_seconds)), "expire_time"
        )

    def revoke_user(self, name: str) -> User:
        request = cluster_service_pb2.RevokeUserRequest(name=f"users/{name}")
        return user_of(self._session.call(self._session.cluster.RevokeUser, request))

    def _update_user(self, user: cluster_pb2.User, field: str) -> User:
        request = cluster_service_pb2.UpdateUserRequest(user=user)
        request.update_mask.paths.append(field)
        return user_of(self._session.call(self._session.cluster.UpdateUser, request))


def user_of(user: cluster_pb2.User) -> User:
    quota = user.quota if user.HasField("quota") else None
    expires_at = user.expire_time.ToJsonString() if user.HasField("expire_time") else None
    shown, budget = User(user.id, user.admin, quota, user.weight, user.revoked, expires_at), user.budget
    if not user.HasField("budget"):
        return shown
    return replace(
        shown,
        gpu_hours=budget.gpu_hours,
        budget_period=budget.period,
        used_gpu_hours=budget.used_gpu_hours,
        budget_renews_at=budget.renew_time.ToJsonString(),
        budget_warning=budget.warning or None,
    )


def _budget(gpu_hours: float | None, period: str) -> cluster_pb2.Budget | None:
    return None if gpu_hours is None else cluster_pb2.Budget(gpu_hours=gpu_hours, period=period)


def _after(seconds: float | None) -> Timestamp | None:
    if seconds is not None and not 0 <= seconds <= job_spec.MAX_DURATION_SECONDS:
        raise InvalidInputError("A token can be valid for up to 3650d.")
    return None if seconds is None else Timestamp(seconds=int(time.time() + seconds))
