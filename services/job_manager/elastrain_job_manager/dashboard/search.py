"""What the text in the search box finds: whatever a row of the list prints to name a job."""

import re

_SPELLED_OUT_ID = re.compile(r"^jobs?[ /]#?(?=[0-9]+$)")


def matches(query: str, job_id: int, name: str, user: str, sweep_id: str) -> bool:
    """Each word must be a part of the name, or else the whole of the id, the user or the sweep."""
    query, name = query.casefold(), name.casefold()
    exact = {str(job_id), f"#{job_id}", "#", user.casefold()}
    if sweep_id:
        exact |= {sweep_id, f"[{sweep_id}]", "sweep", "sweep-"}
    words = _SPELLED_OUT_ID.sub("#", query).split()
    return query in name or all(word in exact or word in name for word in words)
