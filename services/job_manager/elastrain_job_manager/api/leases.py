"""LeaseService."""

from elastrain_job_manager.access import Access
from elastrain_job_manager.files.blob_store import BlobStore
from elastrain_job_manager.store.database import Database


class LeaseApi:
    def __init__(self, database: Database, access: Access, blobs: BlobStore) -> None:
        self._database = database
        self._access = access
        self._blobs = blobs
