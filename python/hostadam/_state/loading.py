"""Copies a checked state dict into the store, so that the optimizer depends on none of it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from hostadam import _core
from hostadam._options import Group, Precision
from hostadam._state import checkpoint, entries, pool, schema
from hostadam._state.checkpoint import Checkpoint, SavedEntry
from hostadam._state.conversion import Wanted
from hostadam._state.profile import Profile
from hostadam._state.store import Store, arrays_of, host_arrays
from hostadam._torch import dispatch, shards

# Freed heap memory goes back to the system after about this many bytes have been released.
_TRIM_BYTES = 8 << 20

_is_private = ContextVar("is_private", default=False)


@contextlib.contextmanager
def private_dicts() -> Iterator[None]:
    """Says that nobody else needs the tensors of the state dicts that this block loads.

    Each is then released as soon as it has been copied, and the state is never held twice. The
    dictionary is left with the optimizer's own tensors, like the result of `state_dict()`.
    """
    token = _is_private.set(True)
    try:
        yield
    finally:
        _is_private.reset(token)


def _is_same_memory(a: Tensor, b: Any) -> bool:
    a, b = shards.local(a), shards.local(b)
    if b is None or (b.is_cpu and pool.block_of(b) is None):
        return False
    return all(f(a) == f(b) for f in (Tensor.data_ptr, Tensor.size, Tensor.stride, Tensor.type))


def _keep(live: Mapping[str, Any], profile: Profile, key: str, value: Tensor) -> Tensor | None:
    if _is_same_memory(value, live.get(key)):
        kept: Tensor = live[key]
        return kept
    # An inference tensor could not be edited, and another optimizer would go on updating its own.
    can_be_used = pool.block_of(value) is None and not value.is_inference()
    return value if profile.keeps_views and can_be_used else None


def _source(saved: SavedEntry) -> schema.State:
    own = {k: v for k, v in saved.entry.items() if k not in (*schema.KEYS, "step")}
    # These take the place of the copies that deepcopy() would make on the wrong device.
    moved = {
        id(leaf): leaf.detach().to(saved.device)
        for leaf in dispatch.leaves(own)
        if isinstance(leaf, Tensor) and saved.device not in (None, leaf.device)
    }
    source = {**saved.entry, **copy.deepcopy(own, moved)}
    if saved.steps is not None:
        source["step"] = saved.steps
    return source


class Load:
    """A load whose memory has been reserved, which has changed nothing until `finish`."""

    def __init__(
        self,
        saved: Checkpoint,
        state: Mapping[Tensor, Any],
        store: Store,
        profile: Profile,
        on_gpu: Callable[[Tensor], bool],
    ) -> None:
        self._saved, self._store = saved, store
        self._releases = _is_private.get() and not profile.keeps_views
        self._unclaimed = copy.deepcopy(saved.unclaimed)
        precisions = {
            param: precision
            for group, precision in zip(saved.groups, map(Precision.of, saved.groups), strict=True)
            for param in group["params"]
        }
        wanted = []
        for one in saved.entries:
            keep = functools.partial(_keep, arrays_of(state.get(one.param)), profile)
            form = precisions[one.param], on_gpu(one.param)
            wanted.append(Wanted(one.param, _source(one), True, *form, keep, one.decode))
        self._reservation = store.reserve_load(wanted, profile, state, self._releases)

    def finish(self, state: MutableMapping[Any, Any]) -> None:
        """The old state goes before any new page is touched."""
        state.clear()
        untrimmed = 0
        for saved, entry in zip(
            self._saved.entries, self._store.fill(self._reservation), strict=True
        ):
            state[saved.param] = entry
            if self._releases:
                untrimmed += sum(part.nbytes for part in host_arrays(saved.entry).values())
                saved.entry.clear()
                saved.entry.update(checkpoint.exported_entry(entry))
            if untrimmed >= _TRIM_BYTES:
                _core.trim_heap()
                untrimmed = 0
        state.update(self._unclaimed)


def as_checkpoint(
    groups: list[Group], state: Mapping[Any, Any], gpu_state: list[int] | None
) -> Checkpoint:
    """Presents the state of an optimizer that has just been unpickled for a load."""
    saved = Checkpoint(groups, [], {}, gpu_state)
    for group in groups:
        for param in dict.fromkeys(filter(state.__contains__, group["params"])):
            # An entry that is invalid stays as it is, for the next step to report.
            with contextlib.suppress(ValueError):
                entries.check(state[param], param)
                saved.entries.append(SavedEntry(param, state[param]))
    return saved
