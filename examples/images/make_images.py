"""Writes scikit-learn's digits as JPEG files, with a folder for each class.

python make_images.py [--size 64] [FOLDER]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def write_images(folder: Path, size: int) -> None:
    """In random ink on grainy paper, so that a file costs about as much to decode as a photograph."""
    digits, rng = load_digits(), np.random.default_rng(0)
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        enlarged = Image.fromarray(pixels.astype("float32") / 16).resize(
            (size, size), Image.Resampling.BICUBIC
        )
        colours = np.asarray(enlarged)[..., None] * rng.uniform(140, 255, 3) + rng.normal(
            20, 8, (size, size, 3)
        )
        path = folder / str(label) / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(colours.clip(0, 255).astype("uint8")).save(path, quality=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("digits"))
    parser.add_argument("--size", type=int, default=64, help="of a side, in pixels")
    args = parser.parse_args()
    write_images(args.folder, args.size)
