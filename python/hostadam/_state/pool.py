"""Tensors over the blocks of the native pool, and what other processes see of them.

A forked child does not inherit the pool, since the next step would make Linux copy every page. It
inherits only the blocks that a state dict refers to, and any use of the others raises an error.
"""

import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils import dlpack

from hostadam import _core
from hostadam._state.schema import Array
from hostadam._torch import layouts, private, shards

NOT_INHERITED = (
    "hostadam: a forked child does not inherit the optimizer's state. Call state_dict() before "
    "the fork, and keep its result; a DataLoader worker needs a copy.deepcopy() of that"
)


class _Backing(NamedTuple):
    """A block of the pool, and the address that its storage had."""

    block: _core.Block
    address: int


class _Storages:
    """A record of the block behind each of some storages, for as long as that storage lives."""

    def __init__(self) -> None:
        self._backings: dict[weakref.ref[UntypedStorage], _Backing] = {}

    def add(self, tensor: Tensor, block: _core.Block) -> None:
        storage = tensor.untyped_storage()
        reference = weakref.ref(storage, self._backings.pop)
        self._backings[reference] = _Backing(block, storage.data_ptr())

    def block_of(self, tensor: Tensor) -> _core.Block | None:
        storage = tensor.untyped_storage()
        backing = self._backings.get(weakref.ref(storage))
        return backing.block if backing and backing.address == storage.data_ptr() else None

    def __iter__(self) -> Iterator[tuple[UntypedStorage, _Backing]]:
        # Another thread may add or drop a storage meanwhile, and copy() is atomic.
        for reference, backing in self._backings.copy().items():
            # share_memory_() moves a storage out of its block.
            if (storage := reference()) is not None and storage.data_ptr() == backing.address:
                yield storage, backing

    def forbid_uninherited(self) -> None:
        for storage, backing in self:
            if not _core.is_pooled(backing.address):
                del self._backings[weakref.ref(storage)]
                private.forbid_access(storage, NOT_INHERITED)


_owned = _Storages()
_exported = _Storages()


def tensor_over(block: _core.Block, array: Array) -> Tensor:
    """Each tensor has a storage of its own, so that saving one does not write a whole slab."""
    like = shards.local(array.like)
    if like.numel() == 0:
        return torch.empty(like.shape, dtype=array.dtype, device="cpu")
    tensor = torch.frombuffer(block, dtype=array.dtype)
    _owned.add(tensor, block)
    return tensor.as_strided_(like.shape, layouts.dense_strides(like))


def _is_plain_on_the_host(part: Any) -> bool:
    return isinstance(part, Tensor) and part.is_cpu and not layouts.unreadable(part)


def block_of(value: Any) -> _core.Block | None:
    """Returns the block that holds a state tensor or its export, if the pool has allocated it."""
    part = shards.local(value)
    if not _is_plain_on_the_host(part):
        return None
    return _owned.block_of(part) or _exported.block_of(part)


def is_exported(tensor: Tensor) -> bool:
    return _exported.block_of(tensor) is not None


def exported_blocks() -> list[_core.Block]:
    return [backing.block for _, backing in _exported]


def exported(value: Any) -> Any:
    """Returns a tensor that has the memory of `value`, and a storage object of its own.

    Sending a tensor to another process moves its storage into shared memory and frees the old
    memory, perhaps on another thread in the middle of a step. That must not happen to the state.
    """
    part = shards.local(value)
    if type(part) is not Tensor or not _is_plain_on_the_host(part) or part.numel() == 0:
        return value
    if part is not value and not shards.is_dtensor(value):
        return value
    with torch.inference_mode(False):
        alias = dlpack.from_dlpack(dlpack.to_dlpack(part.detach()))  # type: ignore[attr-defined]
        if (block := block_of(part)) is not None:
            _exported.add(alias, block)
        return shards.sharded_like(value, alias)


def _before_fork() -> None:
    # Workers can live for the whole run, and have no use for the state.
    if (blocks := exported_blocks()) and not private.is_starting_data_loader_workers():
        _core.inherit_at_next_fork(blocks)


def _after_fork_in_child() -> None:
    _exported.forbid_uninherited()
    _owned.forbid_uninherited()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
