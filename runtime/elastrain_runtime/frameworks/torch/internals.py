"""The private names of PyTorch that the runtime relies on, and the reason to bound its versions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["TorchDispatchMode", "pin_memory"]

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
add_each, add_each_in_place = torch._foreach_add, torch._foreach_add_


def wrap_calls_of_modules(wrap: Callable[[Any], Any]) -> None:
    torch.nn.Module._call_impl = wrap(torch.nn.Module._call_impl)


def is_being_transformed() -> bool:
    """By a tracer, by `vmap` or the like, or by activation checkpointing, which will make the call again."""
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return True
    if torch._C._current_graph_task_id() != -1:
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def is_compiled(module: Any) -> bool:
    is_wrapper = type(module).__name__ == "OptimizedModule" or isinstance(module, torch.jit.ScriptModule)
    return is_wrapper or module._compiled_call_impl is not None


def version_of(tensor: Any) -> int:
    """It rises with each write in place, except one through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def norms_with_statistics(module: Any) -> list[Any]:
    """Those that will use the statistics of the batch, or note them."""
    norms = (each for each in module.modules() if isinstance(each, _NormBase))
    return [
        each
        for each in norms
        if (each.training and each.track_running_stats)
        or (isinstance(each, torch.nn.modules.batchnorm._BatchNorm) and each.running_mean is None)
    ]


def buffers_of(norm: Any) -> dict[str, Any]:
    """The dictionary itself."""
    buffers: dict[str, Any] = norm._buffers
    return buffers


def index_sampler_of(loader: Any) -> Iterable[Any]:
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def fetch(dataset: Any, collate: Any, is_batched: bool, indexes: Any) -> Any:
    return _MapDatasetFetcher(dataset, is_batched, collate, False).fetch(indexes)


def iterates_as_usual(loader: Any) -> bool:
    is_a_pipe = isinstance(loader.dataset, torch.utils.data.IterDataPipe | torch.utils.data.MapDataPipe)
    return type(loader)._get_iterator is torch.utils.data.DataLoader._get_iterator and not is_a_pipe
