"""Counts who holds a tensor's memory, from the reference counts of Python and of torch."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from hostadam._torch import shards


def tensor_id(tensor: Tensor) -> int:
    return int(tensor._cdata)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _storage_references(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) + sys.getrefcount(storage)


def _references(tensor: Any) -> int:
    return int(tensor._use_count()) + sys.getrefcount(tensor)


def _references_with_one_holder() -> tuple[int, int, int]:
    """These depend on the releases of Python and torch, so they are measured."""
    with torch.inference_mode(False):
        param = torch.empty(1, device="cpu")
        wrapper, param.grad = SimpleNamespace(part=param.clone()), param.clone()
    return _storage_references(param), _references(param.grad), _references(wrapper.part)


_OF_A_STORAGE, _OF_A_GRADIENT, _OF_A_PART = _references_with_one_holder()


def others_with_the_storage(tensor: Tensor) -> int:
    """Counts the other tensors that have this one's storage, and the variables that refer to it."""
    return _storage_references(tensor) - _OF_A_STORAGE


def others_with_the_gradient(param: Any) -> int:
    """Counts the ways to a dense gradient beside `.grad`. The caller must not hold it."""
    count = _references(param.grad) - _OF_A_GRADIENT
    if shards.is_dtensor(param.grad):
        count += _references(param.grad._local_tensor) - _OF_A_PART
    return count + others_with_the_storage(shards.local(param.grad))


def is_lent_outside_torch(tensor: Tensor) -> bool:
    """Whether another library or process may have its memory, and hold no tensor of it."""
    storage = tensor.untyped_storage()
    return not storage.resizable() or (tensor.is_cpu and storage.is_shared())


def storages_sent_to_other_processes() -> set[int]:
    return {reference.cdata for reference in list(reductions.shared_cache.values())}
