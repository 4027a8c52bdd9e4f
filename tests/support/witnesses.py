"""Short shell jobs that note each of their starts outside the cluster, and what those notes must show."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from elastrain import Job
from tests.support.cluster import log_of

# A start is named by its time. It notes what it finds, waits for its gate, and leaves its name in its files.
# On a full disk it tries again, so that any failure is the cluster's.
_SCRIPT = """set +e
me=$(date +%s%N)
put() { until echo "$me" >> "$1"; do sleep 0.2; done 2>/dev/null; }
found=$(cat "$ELASTRAIN_OUTPUT_DIR/names" "$ELASTRAIN_CHECKPOINT_DIR/saved" 2>/dev/null)
echo start "$me" $found >> "$NOTES"
[ -z "$SAVES" ] || trap 'put "$ELASTRAIN_CHECKPOINT_DIR/saved"; echo saved "$me" >> "$NOTES"; exit 143' TERM
[ -n "$SAVES" ] || put "$ELASTRAIN_OUTPUT_DIR/names"
until [ -e "$GATE" ]; do echo alive "$me" >> "$NOTES"; sleep 0.2; done
put result
echo finished "$me" >> "$NOTES"
"""

KEYS = {
    "once": {},
    "retried": {"retries": 20},
    "resumable": {"resize": "restart", "resumable": True},
}


@dataclass
class Witness:
    job: Job
    name: str
    kind: str
    notes: Path
    result: str | None = None
    """Once it has been checked."""

    @classmethod
    def submit(cls, rig, client, name, kind, gpus, gate):
        notes = rig.folder / "notes" / name
        notes.parent.mkdir(exist_ok=True)
        notes.touch()
        env = {"GATE": str(gate), "NOTES": str(notes), "SAVES": "yes" * (kind == "resumable")}
        keys = {"name": name, "request_id": name, "gpus": gpus, "time_limit": "1h", "seed": 0, **KEYS[kind]}
        return cls(rig.submit(_SCRIPT, client, env=env, **keys), name, kind, notes)

    def noted(self, what):
        """For each such note, the start's name and what it found."""
        lines = map(str.split, self.notes.read_text().splitlines())
        return [(words[1], words[2:]) for words in lines if words[0] == what]

    def check(self, folder, lost_workers):
        """After its end. Only the loss of workers excuses a second run, or a failure."""
        status, starts = self.job.status(), self.noted("start")
        told = f"job {status.id} is {status.state}: {status.reason}\n{self._story()}\n"
        told += log_of(self.job)[-2000:]
        names = [line.split()[1] for line in self.notes.read_text().splitlines()]
        assert names == sorted(names), f"a start went on beside a later one. {told}"
        if self.kind == "resumable":
            assert status.run == 1, told
            for name, _ in [] if lost_workers else self.noted("saved"):
                assert all(name in found for later, found in starts if later > name), f"lost work. {told}"
        else:
            assert len(starts) <= (status.run if self.kind == "retried" and lost_workers else 1), told
            assert not any(found for _, found in starts), f"a run found another's files. {told}"
        if self.kind == "once" and lost_workers and status.state == "failed":
            assert "no retry left" in status.reason and not self.noted("finished"), told
            return
        assert status.state == "succeeded", told
        self.result = starts[-1][0]
        self.check_outputs(folder)

    def check_outputs(self, folder):
        """They are those of its last start, and of no other."""
        self.job.download_outputs(folder := folder / self.name)
        for name in ["result"] + ["names"] * (self.kind != "resumable"):
            found = (folder / name).read_text().split() if (folder / name).exists() else None
            if self.kind == "resumable" and found:  # it may be stopped just as it ends, and keeps its folder
                found = found[-1:]
            assert found == [self.result], f"job {self.job.id}: {name} is {found}\n{self._story()}"

    def _story(self):
        return "\n".join(line for line, _ in groupby(self.notes.read_text().splitlines()))
