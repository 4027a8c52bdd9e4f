"""What a change can wake: those who watch the database name one of these."""

OUTBOX_TOPIC = "outbox"
IDENTITIES_TOPIC = "users and nodes"
SEARCHES_TOPIC = "searches"


def job_topic(job_id: int) -> str:
    return f"jobs/{job_id}"


def node_topic(name: str) -> str:
    return f"nodes/{name}"
