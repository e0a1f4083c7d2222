"""Which parameters DDP replicates. It reduces their `.grad` in place when backward ends, so their
gradients cannot leave the device before that."""

import math
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hostadam._torch import shards

_wrappers_by_id: Counter[int] = Counter()


def add(wrapper: object, params: Iterable[Tensor]) -> None:
    """The wrapper keeps the parameters alive, so their ids are valid for as long as it lives."""
    ids = Counter(map(id, params))
    _wrappers_by_id.update(ids)
    weakref.finalize(wrapper, _wrappers_by_id.__isub__, ids).atexit = False


def is_replicated(param: Tensor) -> bool:
    return id(param) in _wrappers_by_id


def may_have_copies(param: Any) -> bool:
    """Whether another rank may hold the same elements, whoever keeps the two equal."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if not shards.is_dtensor(param):
        return ranks > 1
    sizes = zip(param.device_mesh.shape, param.placements, strict=True)
    return bool(math.prod(size for size, place in sizes if not place.is_replicate()) < ranks)
