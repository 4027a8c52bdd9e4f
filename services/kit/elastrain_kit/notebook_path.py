"""The path under which a notebook is served, which its node and the job manager must agree on."""

import hmac


def notebook_path(job_id: int | str, group_secret: str) -> str:
    """Notebooks share an origin, so one that knew another's path could use a visitor's cookie for it."""
    return f"/{job_id}/{hmac.digest(group_secret.encode(), b'notebook', 'sha256').hex()[:32]}/"
