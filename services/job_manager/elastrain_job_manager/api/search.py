"""What the text in the search box finds: whatever a row of the list prints to name a job."""

import re

_SPELLED_OUT_ID = re.compile(r"^jobs?[ /]#?(?=[0-9]+$)")


class Search:
    def __init__(self, query: str) -> None:
        self._phrase = query.casefold()
        self._words = _SPELLED_OUT_ID.sub("#", self._phrase).split()

    def finds(self, job_id: int, name: str, user: str, sweep_id: str) -> bool:
        """Each word must be a part of the name, or else the whole of the id, the user or the sweep."""
        name = name.casefold()
        labels = [str(job_id), f"#{job_id}", "#", user.casefold()]  # "#" and "sweep-" are half typed
        if sweep_id:
            labels += [sweep_id, f"[{sweep_id}]", "sweep", "sweep-"]
        return self._phrase in name or all(word in labels or word in name for word in self._words)
