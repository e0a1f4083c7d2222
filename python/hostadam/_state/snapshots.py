"""Makes `.cpu()` of a GPU parameter's state a snapshot, as it is in torch, without a copy.

Our state is on the CPU already, where `.cpu()` would return the tensor itself. A snapshot is a
second owner of the same memory instead. Whichever owner is written first, by a step or by the
program, moves to a copy, and only if the other is still alive. So a save costs no memory, and a
thread that is saving a snapshot never sees it change.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hostadam import _core
from hostadam._state import pool, schema
from hostadam._state.schema import Array
from hostadam._torch import dispatch, layouts, shards, subclasses, watching

Allocate = Callable[[Sequence[Array]], list[Tensor]]

# An owner lives for as long as one of its storages does, which a pickler may hold without a tensor.
_owners: "weakref.WeakKeyDictionary[UntypedStorage, _Owner]" = weakref.WeakKeyDictionary()
# Each set has the owners of one block, of which there have been several. The key is its id.
_shared: "dict[int, weakref.WeakSet[_Owner]]" = {}


class _Owner:
    """The tensors that would have one memory in torch: an array, its exports and their views."""

    def __init__(self, allocate: Allocate, other: "_Owner | None" = None) -> None:
        """An owner that shares the memory of an `other` is a snapshot."""
        self.allocate, self.is_snapshot = allocate, other is not None
        self.sharers: weakref.WeakSet[_Owner] = other.sharers if other else weakref.WeakSet()
        self.sharers.add(self)
        self._tensors = weakref.WeakValueDictionary[int, Tensor]()
        if other is not None:
            _shared[id(self.sharers)] = self.sharers

    def add(self, tensor: Tensor) -> Tensor:
        """Makes a plain tensor, or a DTensor around one, a StateTensor of this owner."""
        part = shards.local(tensor)
        _owners[part.untyped_storage()] = self
        self._tensors[id(part)] = part
        for one in (part, tensor):
            if not isinstance(one, StateTensor):
                one.__class__ = StateTensor if one is part else _sharded_class()
        return tensor

    def leave(self, written: Tensor) -> None:
        """Moves to a copy of the memory behind `written`, if another owner has that too."""
        if len(self.sharers) < 2 or (block := pool.block_of(written)) is None:
            return
        old = torch.frombuffer(block, dtype=torch.uint8)
        (new,) = self.allocate([Array("copy", old, torch.uint8)])
        new.copy_(old)
        # The program may have given a tensor other memory since it was added.
        tensors = [t for t in self._tensors.values() if _owner_of(t) is self]
        moved: dict[UntypedStorage, UntypedStorage] = {}
        for tensor in (t for t in tensors if pool.block_of(t) is block):
            if (storage := tensor.untyped_storage()) not in moved:
                twin = pool.exported(new) if pool.is_exported(tensor) else new
                moved[storage] = twin.untyped_storage()
            offset = (tensor.data_ptr() - old.data_ptr()) // tensor.element_size()
            with torch.inference_mode():
                tensor.set_(moved[storage], offset, tensor.shape, tensor.stride())
        for before, after in moved.items():
            _owners[after] = _owners.pop(before)
        self.sharers.discard(self)
        self.sharers = weakref.WeakSet([self])


def _owner_of(value: Any) -> _Owner | None:
    part = shards.local(value)
    is_dense = isinstance(part, Tensor) and part.is_cpu and part.layout == torch.strided
    if not is_dense or part.is_nested or layouts.is_opaque(part):
        return None
    return _owners.get(part.untyped_storage())


def _plain(tensor: Tensor) -> Tensor:
    """Returns a tensor with the same storage, and the class that torch's state would have."""
    with subclasses.unwatched():
        return tensor.detach()


def _is_a_snapshot(tensor: Tensor) -> bool:
    return (owner := _owner_of(tensor)) is not None and owner.is_snapshot


def _is_live(value: Any) -> bool:
    return isinstance(value, StateTensor) and not _is_a_snapshot(value)


def _snapshot(tensor: Tensor) -> Tensor:
    owner, part = _owner_of(tensor), shards.local(tensor)
    block = pool.block_of(part)
    # A small part would keep the whole block, and make the next step copy all of it.
    if owner is None or block is None or part.nbytes != memoryview(block).nbytes:
        return shards.sharded_like(tensor, part.clone())
    alias = shards.sharded_like(tensor, pool.exported(part.detach()))
    return _Owner(owner.allocate, owner).add(alias)


def _prepare_to_write(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) and (owner := _owner_of(value)) is not None:
            owner.leave(shards.local(value))


class StateTensor(Tensor):
    """A state tensor that torch would keep on a GPU, a view of one, or a snapshot of one.

    What is computed from it, copied from it or saved from it is a plain tensor.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # It may have been exported before the update that is now writing its memory.
        if func not in watching.READS_NO_VALUE and _core.is_any_updating():
            with watching.no_torch_functions():
                _core.await_tensors(dispatch.map_only(Tensor, shards.local, args), kwargs)
        if _shared:
            with subclasses.unwatched():
                _prepare_to_write(dispatch.leaves(subclasses.written_by(func, args, kwargs)))
        if all(kind is Tensor or issubclass(kind, StateTensor) for kind in types):
            with subclasses.unwatched():
                result = func(*args, **kwargs)
        else:
            # The other subclasses in the call must still have their turn.
            plain_args, plain_kwargs = dispatch.map_only(StateTensor, _plain, (args, kwargs))
            result = func(*plain_args, **plain_kwargs)
        if not isinstance(result, Tensor) and type(result) not in (list, tuple):
            return result
        with subclasses.unwatched():
            if args and result is args[0]:
                devices = subclasses.named_devices(func, args, kwargs)
                is_moved = devices and _is_live(result) and not any(map(_is_live, devices))
                return _snapshot(result) if is_moved else result
            for one in [result] if isinstance(result, Tensor) else result:
                is_plain = type(one) is Tensor or shards.is_dtensor(one)
                if is_plain and (owner := _owner_of(one)) is not None:
                    owner.add(one)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_plain(self), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)


@functools.cache
def _sharded_class() -> type[Tensor]:
    from torch.distributed.tensor import DTensor

    # It has no `__slots__` of its own, since async_save's stager copies those that it finds there.
    return type("StateDTensor", (StateTensor, DTensor), {})


def watch(tensor: Tensor, allocate: Allocate) -> Tensor:
    """Turns a host tensor of a GPU parameter's state into a StateTensor, in place."""
    with subclasses.unwatched():
        return (_owner_of(tensor) or _Owner(allocate)).add(tensor)


def exported(value: Any) -> Any:
    """Does what `pool.exported` does. The result stays with `value` when that moves."""
    if not isinstance(value, StateTensor):
        return pool.exported(value)
    with subclasses.unwatched():
        alias, owner = pool.exported(value.detach()), _owner_of(value)
        return alias if owner is None else owner.add(alias)


def are_pending() -> bool:
    """Whether any snapshot still has the memory of another owner."""
    if not _shared:
        return False
    for key, sharers in _shared.copy().items():
        if len(sharers) < 2:
            _shared.pop(key, None)
    return bool(_shared)


def separate_from(entries: Iterable[Any]) -> None:
    """Leaves each snapshot of these entries its values, before they are written past torch."""
    if are_pending():
        with subclasses.unwatched():
            for entry in (entry for entry in entries if isinstance(entry, dict)):
                _prepare_to_write(value for key, value in entry.items() if key in schema.KEYS)
