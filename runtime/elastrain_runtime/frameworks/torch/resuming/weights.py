"""The weights of the script's models, by the names that `state_dict` gives them."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from elastrain_runtime.frameworks.torch import tensors
from elastrain_runtime.frameworks.torch.tensors import Tensor

_STORED_FROZEN_BYTES = 2**30
"""A larger base model is left out of checkpoints for as long as it stays as the script loaded it."""


class Weights:
    def __init__(self, models: Mapping[str, Any]) -> None:
        self._models = models
        frozen = {name: each for name, each in self.all().items() if not each.requires_grad}
        if sum(each.nbytes for each in frozen.values()) <= _STORED_FROZEN_BYTES:
            frozen = {}
        self._frozen = dict(zip(frozen, tensors.fingerprints(list(frozen.values())), strict=True))
        self.frozen_digest = hashlib.sha256(repr([n for _, n in self._frozen.values()]).encode()).hexdigest()[
            :16
        ]

    def all(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {}
        for prefix, model in self._models.items():
            every = model.state_dict(prefix=f"{prefix}." if len(self._models) > 1 else "", keep_vars=True)
            named |= {
                name: each
                for name, each in every.items()
                if isinstance(each, torch.Tensor) and tensors.is_plain(each)
            }
        return named

    def to_store(self) -> dict[str, Tensor]:
        named = self.all()
        frozen = [name for name in self._frozen if name in named]
        marks = zip(frozen, tensors.fingerprints([named[name] for name in frozen]), strict=True)
        unchanged = {name for name, mark in marks if mark == self._frozen[name]}
        return {name: each for name, each in named.items() if name not in unchanged}


def sha256_of(weights: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for each in weights:
        hasher.update(tensors.array_of(each.detach().contiguous()).data)
    return hasher.hexdigest()
