"""Sets of libraries, each stored once under its digest."""

import hashlib
import json
from collections.abc import Mapping

import sqlalchemy as sa

from elastrain_job_manager.store.schema import library_sets
from elastrain_job_manager.store.transaction import Transaction

# Built once, since it runs whenever a job is looked at.
_VERSIONS = sa.select(library_sets.c.versions).filter_by(digest=sa.bindparam("wanted"))


def save(tx: Transaction, versions: Mapping[str, str]) -> str:
    ordered = dict(sorted(versions.items()))
    digest = hashlib.sha256(json.dumps(ordered).encode()).hexdigest()
    if not tx.run(sa.select(library_sets.c.digest).filter_by(digest=digest)).first():
        tx.run(library_sets.insert(), {"digest": digest, "versions": ordered})
    return digest


def read(tx: Transaction, digest: str) -> dict[str, str]:
    """Empty for a job or a node that has reported none."""
    if not digest:
        return {}
    return dict(tx.run(_VERSIONS, {"wanted": digest}).scalar() or {})
