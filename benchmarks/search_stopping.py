"""Device time of a search of 32 trials with early stopping, against running all of them to the end.

python benchmarks/search_stopping.py [--seeds 1 2]

The trials really train, on CPU slots. The time is what `usage` counts, with starts and stops.
"""

import argparse
import shutil
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from bench import WORKLOAD, cluster
from sklearn.datasets import load_digits

from elastrain import Client

SPACE = {"lr": "log:1e-3..3.0", "decay": "log:1e-6..1e-1", "width": "log:8..128", "act": "relu,tanh"}


def search(client: Client, workdir: Path, seed: int, *, stops: bool) -> tuple[float, dict[str, float]]:
    """Its device seconds, and its best trial's metrics."""
    tag = f"{seed}-{stops}"
    metric = {"stop_early" if stops else "by": "val_loss"}
    group = client.submit_search(
        SPACE, "python digits_trial.py", trials=32, at_once=8, seed=seed, tags=tag, workdir=workdir, **metric
    )
    group.wait()
    rows = client.usage(datetime.now() - timedelta(days=1), datetime.now() + timedelta(hours=1), by="tag")
    return sum(row.gpu_hours for row in rows if row.tag == tag) * 3600, group.ranking().best.metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as name, cluster(8) as client:
        x, y = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(y))
        np.savez(Path(name, "digits.npz"), x=x[order] / 16, y=y[order])
        shutil.copy(WORKLOAD / "digits_trial.py", name)
        for seed in seeds:
            (whole, best), (stopped, best_stopped) = (
                search(client, Path(name), seed, stops=stops) for stops in (False, True)
            )
            print(
                f"seed {seed}: {stopped:.0f} s against {whole:.0f} s, ratio {stopped / whole:.2f}; "
                f"val_loss {best_stopped['val_loss']:.4f} against {best['val_loss']:.4f}, "
                f"val_accuracy {best_stopped['val_accuracy']:.3f} against {best['val_accuracy']:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
