"""`torch_job.py hash`, `torch_job.py cap MIB`, or `torch_job.py cost BATCH MICRO_BATCHES`."""

import statistics
import sys
import time
from typing import Any

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        stages = [*normed(inputs, width, 1), nn.ReLU(), *normed(width, width, 3, stride), nn.ReLU()]
        self.body = nn.Sequential(*stages, *normed(width, 4 * width, 1))
        self.shortcut = nn.Sequential(*normed(inputs, 4 * width, 1, stride) * (inputs != 4 * width))

    def forward(self, images: Any) -> Any:
        return torch.relu(self.body(images) + self.shortcut(images))


class GlobalMean(nn.Module):  # type: ignore[misc]
    def forward(self, images: Any) -> Any:
        return images.mean((2, 3))


def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet(depths: list[int]) -> Any:
    layers, inputs = [*normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for number in range(depth):
            layers.append(Bottleneck(inputs, 64 << stage, 2 if stage and not number else 1))
            inputs = 256 << stage
    return nn.Sequential(*layers, GlobalMean(), nn.Dropout(0.1), nn.Linear(inputs, 1000)).to(device)


def train(model: Any, batch: int, size: int, steps: int, micro_batches: int = 1) -> list[float]:
    images, labels = torch.randn(batch, 3, size, size).to(device), torch.randint(1000, (batch,)).to(device)
    optimizer, seconds = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
    for _ in range(steps):
        began = time.monotonic()
        optimizer.zero_grad()
        for some, wanted in zip(images.chunk(micro_batches), labels.chunk(micro_batches), strict=True):
            (loss := nn.functional.cross_entropy(model(some), wanted) / micro_batches).backward()
        optimizer.step()
        loss.item()
        seconds.append(time.monotonic() - began)
    return seconds


def main(what: str, *numbers: int) -> None:
    if what == "hash":
        train(resnet([1, 1]), 16, 16, 200 if device == "cuda" else 12)
    elif what == "cap":
        print(len([torch.ones(2**18, device=device) for _ in range(numbers[0] + 64)]))
    else:
        torch.use_deterministic_algorithms(
            numbers[1] > 1 or torch.are_deterministic_algorithms_enabled(), warn_only=True
        )
        torch.utils.deterministic.fill_uninitialized_memory = False
        seconds = (
            train(resnet([3, 4, 6, 3]), numbers[0], 224, 25, numbers[1])
            if device == "cuda"
            else train(resnet([1]), numbers[0], 16, 8, numbers[1])
        )
        print("seconds", statistics.median(seconds[4:]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
