"""The job manager's CPU time for a search's page and for `compare`, with 1,000 trials against 100.

python benchmarks/search_size.py

The trials are real jobs of 50 reports each. The page's time is that of the calls which one refresh makes.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.services.job_manager.dashboard.visiting import call, dashboard_address
from tests.support.cluster import Cluster

SPACE = {"lr": "log:1e-5..1e-1", "layers": "2..8", "act": "relu,gelu"}
TRIAL = """
for n in $(seq 50); do
  echo "{\\"step\\": $n, \\"val_loss\\": $lr, \\"loss\\": $layers}" >> $ELASTRAIN_METRICS_FILE
done
echo $act
"""
_REPEATS = 10


def costs(cluster: Cluster, trials: int) -> dict[str, float]:
    began = time.monotonic()
    search = cluster.admin.submit_search(SPACE, TRIAL, trials=trials, at_once=16, workdir=cluster.workdir)
    search.wait()
    print(f"{trials} trials took {time.monotonic() - began:.0f} s", flush=True)
    address, token = dashboard_address(cluster), cluster.token("admin")
    manager = psutil.Process(cluster.processes["job-manager"].pid)

    def page() -> None:
        ranking = call(address, token, "HistoryService/RankSweep", name=f"sweeps/{search.id}").json
        shown = [job["id"] for job in ranking["jobs"][:32]]
        curves = call(address, token, "HistoryService/CompareCurves", jobIds=shown, metric=ranking["by"]).json
        assert (len(ranking["jobs"]), len(curves["curves"])) == (trials, 32)

    def cpu_seconds(action: Callable[[], object]) -> float:
        before = sum(manager.cpu_times()[:2])
        for _ in range(_REPEATS):
            action()
        return (sum(manager.cpu_times()[:2]) - before) / _REPEATS

    return {"page": cpu_seconds(page), "compare": cpu_seconds(lambda: cluster.cli("compare", search.id))}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.serve("gpu-expander", "mem-controller", interval="10s")
        cluster.join("node", "--slots", "16", "--no-isolate-users")
        few, many = costs(cluster, 100), costs(cluster, 1000)
    for name in few:
        print(f"{name}: {many[name]:.3f} s against {few[name]:.3f} s, ratio {many[name] / few[name]:.1f}")


if __name__ == "__main__":
    main()
