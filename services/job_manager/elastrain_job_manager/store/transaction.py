"""One transaction, in terms of records."""

from elastrain_job_manager.store.events import EventQueries
from elastrain_job_manager.store.identities import IdentityQueries
from elastrain_job_manager.store.jobs import JobQueries


class Transaction(JobQueries, EventQueries, IdentityQueries):
    """The other tables have modules of functions that take one, such as `searches`."""
