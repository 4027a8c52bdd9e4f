"""`demo`."""

import importlib.util
import os
from pathlib import Path
from typing import Annotated

import typer

from elastrain import ElastrainError, InvalidInputError
from elastrain.cli.output import JsonFlag, print_json

_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def demo(
    fashion_mnist: Annotated[
        bool, typer.Option("--fashion-mnist", help="Not scikit-learn's digits.")
    ] = False,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Fashion-MNIST's four .gz files. Default: Debian's, or Keras's download."
        ),
    ] = None,
    torch: Annotated[
        bool, typer.Option("--torch", help="A loop written in PyTorch, and not Keras's fit.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Two users share a cluster, and a training job grows, shrinks and ends with the same bits."""
    from elastrain.cli.output import console
    from elastrain_cluster.demo import story, view
    from elastrain_cluster.local.temporary import temporary_cluster

    if torch and not importlib.util.find_spec("torch"):
        raise InvalidInputError("--torch: PyTorch is not installed here.")
    if torch and (fashion_mnist or data):
        raise InvalidInputError("--torch trains on the digits. Leave out --fashion-mnist and --data.")
    arguments = []
    if fashion_mnist or data:
        folder = data or (_DEBIAN_FASHION_MNIST if _DEBIAN_FASHION_MNIST.is_dir() else None)
        if folder and not (folder / "train-images-idx3-ubyte.gz").is_file():
            raise InvalidInputError(f"--data: {folder} has no train-images-idx3-ubyte.gz.")
        arguments = ["--fashion-mnist", *(["--data", str(folder.resolve())] if folder else [])]

    # With a core for every slot, the expander would see that so short a job gains nothing by growing back.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: story.SLOTS - 1])
    with temporary_cluster([f"--slots={story.SLOTS}"]) as cluster, view.live(console(stderr=True)) as show:
        result = story.play(*cluster.login, "train_torch.py" if torch else "train.py", arguments, show)
    if as_json:
        print_json(result)
    else:
        print(view.summary(result))
    if result.elastic_sha256 != result.undisturbed_sha256:
        raise ElastrainError("The two runs ended with different weights.")
