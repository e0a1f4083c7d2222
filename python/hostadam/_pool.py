"""Puts state tensors in the pool."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hostadam import _core, _moments, _shards, _tensors
from hostadam._host import memory
from hostadam._state import Array, State


class Placement(NamedTuple):
    """`state[array.key]` is to be a pooled tensor holding `source`, or zeros."""

    state: State
    array: Array
    source: Tensor | None


def is_pooled(value: Tensor) -> bool:
    return _core.is_pooled(_shards.local(value).data_ptr())


def _alternatives(arrays: list[Array], refused: set[str]) -> dict[str, int]:
    """What the same arrays would take with each state_dtype."""
    rest = sum(array.nbytes for array in arrays if array.key not in _moments.KEYS)
    firsts = (array for array in arrays if array.key in ("exp_avg", "exp_avg_int8"))
    elements = sum(array.nbytes // array.dtype.itemsize for array in firsts)
    return {
        f"state_dtype={name!r}": rest + int(elements * size)
        for name, size in _moments.BYTES_PER_ELEMENT.items()
        if name not in refused and not any(_moments.refusal(array.like, name) for array in arrays)
    }


class Pool(NamedTuple):
    engine: _core.Engine
    numa_node: int
    # What a framework rules out, so that no error suggests it.
    refused_formats: set[str]

    def reserve(
        self, placements: Sequence[Placement], freed: int = 0, alone: bool = False
    ) -> list[_core.Block]:
        """Address space for each placement. This is the part that can raise MemoryError."""
        arrays = [placement.array for placement in placements]
        sizes = [array.nbytes for array in arrays]
        memory.check(sum(sizes), _alternatives(arrays, self.refused_formats), freed, alone)
        return _core.allocate_blocks(sizes, self.numa_node)

    def fill(self, placements: Sequence[Placement], blocks: Sequence[_core.Block]) -> None:
        """Each tensor has a storage of its own, so that saving one does not write a whole slab."""
        # A copy touches its own pages, and finds them in the cache just after they are zeroed.
        pairs = zip(placements, blocks, strict=True)
        self.engine.first_touch([block for placement, block in pairs if placement.source is None])
        # State made under inference mode could never be edited outside it.
        with torch.inference_mode(False), torch.no_grad():
            for (state, array, source), block in zip(placements, blocks, strict=True):
                like = _shards.local(array.like)
                if like.numel() == 0:
                    tensor = torch.empty(like.shape, dtype=array.dtype, device="cpu")
                else:
                    flat = torch.frombuffer(block, dtype=array.dtype)
                    tensor = flat.as_strided_(like.shape, _tensors.dense_strides(like))
                if source is not None:
                    tensor.copy_(_shards.local_array(source))
                state[array.key] = _shards.sharded_like(array.like, tensor)

    def place(self, placements: Sequence[Placement], alone: bool = False) -> None:
        self.fill(placements, self.reserve(placements, alone=alone))
