"""`fill_memory.py CAP_MIB` makes tensors until TensorFlow refuses, which must be before the cap is passed."""

import os
import sys

import tensorflow as tf

_PIECE_MIB = 16


def main(cap_mib: int) -> None:
    cards = tf.config.list_physical_devices("GPU")
    if os.getenv("CUDA_VISIBLE_DEVICES") and not cards:
        sys.exit("TensorFlow sees no GPU. Install Elastrain's `gpu` extra.")
    for card in cards:  # as most scripts begin
        tf.config.experimental.set_memory_growth(card, True)
    held: list[object] = []
    try:
        while len(held) * _PIECE_MIB <= cap_mib:
            held.append(tf.fill([_PIECE_MIB << 18], 1.0))
    except tf.errors.ResourceExhaustedError:
        print(f"Under a cap of {cap_mib}MiB, TensorFlow refused more after {len(held) * _PIECE_MIB}MiB.")
        sys.exit(0 if len(held) * _PIECE_MIB >= cap_mib / 4 else "That is far less than the cap.")
    sys.exit(f"TensorFlow went past its cap of {cap_mib}MiB.")


if __name__ == "__main__":
    main(int(sys.argv[1]))
