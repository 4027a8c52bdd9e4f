"""Peak memory of a step as the logical workers double, beside plain `fit` in the same process. Linux only.

The model has 100 MB of weights. Its optimizer is SGD, whose own needs do not hide those of the sums.

    python benchmarks/logical_workers.py [--most 64]
"""

import argparse
import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import keras

import elastrain
from benchmarks.workload import models


def resident_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024


class Peak(keras.callbacks.Callback):
    """Over what is resident before the last epoch, so without the trial of the cut."""

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # the kernel forgets the peak so far
        self.before = resident_bytes("VmRSS")

    def on_train_end(self, logs: object = None) -> None:
        self.bytes = resident_bytes("VmHWM") - self.before


def peak_bytes(fit: Callable[..., object]) -> int:
    fit(*models.data(1), batch_size=models.BATCH, epochs=2, callbacks=[peak := Peak()], verbose=0)
    return peak.bytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--most", type=int, default=64)
    doublings = parser.parse_args().most.bit_length()

    model = models.build("100MB")
    model.compile("sgd", "sparse_categorical_crossentropy")
    gradient = 4 * model.count_params()
    plain = peak_bytes(model.fit)
    print(f"{'logical workers':>15} {'peak':>8} {'in gradients':>13} {'/ plain fit':>12}")
    for name, found in [("plain fit", plain)] + [
        (2**power, peak_bytes(functools.partial(elastrain.fit, model, logical_workers=2**power)))
        for power in range(doublings)
    ]:
        print(f"{name:>15} {found / 1e6:>5.0f} MB {found / gradient:>13.1f} {found / plain:>12.1f}")


if __name__ == "__main__":
    main()
