"""Keeps the state of some parameters on their GPUs, within `gpu_state_bytes` on each.

Such state has the keys and dtypes of the default format, so any budget can load its checkpoint.
"""

import contextlib
import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from hostadam import _core, _options
from hostadam._options import Group, Precision
from hostadam._state import entries, gpu_budget, schema
from hostadam._state.checkpoint import Checkpoint, SavedEntry
from hostadam._state.conversion import Wanted
from hostadam._state.profile import Profile
from hostadam._state.store import Store
from hostadam._step.gpu_update import OnGpu
from hostadam._torch import layouts, shards

States = MutableMapping[Tensor, Any]
# A parameter with a lower number is kept first.
Rank = Callable[[Tensor], float]
_Chosen = dict[int, tuple[Tensor, Group]]


def _has_maximum(entry: Mapping[str, Any], group: Group) -> bool:
    """A maximum that amsgrad has left behind is kept, as in torch."""
    return group["amsgrad"] or not entry.keys().isdisjoint(schema.KEYS_BY_USE["amsgrad"])


def _arrays(param: Tensor, entry: Mapping[str, Any], group: Group) -> list[schema.Array]:
    return schema.arrays(param, entry, _has_maximum(entry, group), Precision())


def _is_ready(param: Tensor, entry: Mapping[str, Any], group: Group) -> bool:
    weight, arrays = shards.local(param), _arrays(param, entry, group)
    if entry.keys() & schema.KEYS != {array.key for array in arrays}:
        return False
    parts = (shards.local_array(entry[array.key]) for array in arrays)
    return all(
        (part.device, part.dtype, part.shape) == (weight.device, array.dtype, weight.shape)
        and layouts.has_strides(part, weight.stride())
        for array, part in zip(arrays, parts, strict=True)
    )


def _largest_part(param: Any) -> int:
    """Counts the elements of the largest shard, since all ranks have to make the same choice."""
    shape = list(param.shape)
    if shards.is_dtensor(param):
        for ranks, placement in zip(param.device_mesh.shape, param.placements, strict=True):
            if (dim := getattr(placement, "dim", None)) is not None:
                shape[dim] = -(-shape[dim] // ranks)
    return math.prod(shape)


def _candidates(groups: list[Group]) -> Iterator[tuple[Tensor, Group]]:
    for group in groups:
        for param in group["params"]:
            if shards.is_fsdp1(param):
                raise ValueError("hostadam: gpu_state_bytes needs FSDP2, not FSDP1")
            weight = shards.local(param)
            if (
                weight.is_cuda
                and (param.requires_grad or param.grad is not None)
                and weight.dtype in layouts.KERNEL_DTYPES
                and not layouts.unreadable(weight)
                and layouts.has_strides(weight, layouts.dense_strides(weight))
            ):
                yield param, group


class GpuState:
    """Chooses the parameters, and moves their state to where the choice says."""

    def __init__(self, budget: Any) -> None:
        self.budget = _options.byte_count(budget, "gpu_state_bytes")
        self._chosen: _Chosen = {}
        self._chosen_for: tuple[Any, ...] = ()

    def __bool__(self) -> bool:
        return bool(self._chosen)

    def __contains__(self, param: Tensor) -> bool:
        return id(param) in self._chosen

    def update_for(
        self, param: Tensor, grad: Tensor, options: _core.Options, amsgrad: bool
    ) -> OnGpu:
        return OnGpu(param, grad, options, amsgrad, gpu_budget.slice_elements(self.budget))

    def nbytes(self, state: States) -> int:
        items = (item for p, _ in self._chosen.values() for item in state.get(p, {}).items())
        return sum(shards.local(value).nbytes for key, value in items if key in schema.KEYS)

    def _choose(self, groups: list[Group], state: States, rank: Rank) -> _Chosen:
        """Takes each parameter that still fits, in order."""
        used: Counter[torch.device] = Counter()
        room = self.budget - gpu_budget.temporary_bytes(self.budget)
        chosen: _Chosen = {}
        for param, group in sorted(_candidates(groups), key=lambda pair: rank(pair[0])):
            weight, entry = shards.local(param), state.get(param) or {}
            # The last dtype is the gradient's.
            dtypes = [*(array.dtype for array in _arrays(param, entry, group)), weight.dtype]
            cost = gpu_budget.allocated_bytes(d.itemsize * _largest_part(param) for d in dtypes)
            if id(param) not in chosen and used[weight.device] + cost <= room:
                used[weight.device] += cost
                chosen[id(param)] = param, group
        return chosen

    def arrange(
        self, groups: list[Group], state: States, store: Store, profile: Profile, rank: Rank | None
    ) -> None:
        """Runs before a step. The choice stays for as long as the parameters stay as they are.

        Without `rank` it stays in any case, because a part of the step has already begun.
        """
        kinds = tuple(
            (id(p), p.requires_grad, p.dtype, p.device, p.shape, group["amsgrad"])
            for group in groups
            for p in group["params"]
        )
        if rank is not None and kinds != self._chosen_for:
            chosen = self._choose(groups, state, rank)
            for key, (param, group) in self._chosen.items():
                if key not in chosen and state.get(param):
                    entries.check(state[param], param)
                    wanted = Wanted(param, state[param], group["amsgrad"], Precision.of(group))
                    (state[param],) = store.prepare([wanted], profile)
            self._chosen, self._chosen_for = chosen, kinds
        for param, group in self._chosen.values():
            if param.grad is not None or state.get(param):
                # The plan reports an invalid entry, and names its parameter.
                with contextlib.suppress(ValueError):
                    entries.check(state.get(param, {}), param)
                    _place(SavedEntry(param, state.get(param, {})), group, state, store, profile)

    def take_from(self, saved: Checkpoint, live: States) -> tuple[Checkpoint, list[SavedEntry]]:
        """Chooses for a load. Returns what goes to the host, and the entries for the GPUs."""
        if not self.budget:
            return saved, []
        by_param = {one.param: one.entry for one in saved.entries}

        def rank(param: Tensor) -> float:
            # Beside a reduced format, fp32 moments are those that were on a GPU before.
            moment = dict(by_param.get(param, {})).get("exp_avg")
            return getattr(moment, "dtype", None) != torch.float32

        chosen = self._choose(saved.groups, by_param, rank)
        for_the_host = [one for one in saved.entries if id(one.param) not in chosen]
        mine = [_own_copy(one, live) for one in saved.entries if id(one.param) in chosen]
        return saved._replace(entries=for_the_host), mine

    def finish_load(
        self,
        mine: list[SavedEntry],
        groups: list[Group],
        state: States,
        store: Store,
        profile: Profile,
    ) -> None:
        group_of = {id(param): group for group in groups for param in group["params"]}
        self._chosen = {id(one.param): (one.param, group_of[id(one.param)]) for one in mine}
        # The next step chooses again, when it knows the order of the forward.
        self._chosen_for = ()
        for one in mine:
            _place(one, group_of[id(one.param)], state, store, profile)

    def with_the_groups_keys(self, state: States, store: Store, profile: Profile) -> States:
        """Returns the state as a checkpoint holds it.

        A distributed load demands the keys that its own state has, whatever its budget. So where a
        sharded parameter's group has other keys, it is saved in the group's format.
        """
        converted = {}
        for param, group in self._chosen.values():
            if shards.is_dtensor(param) and (entry := state.get(param)):
                precision = schema.precision_for(param, Precision.of(group))
                if (
                    any(a.key not in entry for a in schema.arrays(param, entry, False, precision))
                    or precision.weight_bits != 32
                ):
                    (converted[param],) = store.prepare(
                        [Wanted(param, entry, False, precision)], profile
                    )
        return {**state, **converted} if converted else state


def _own_copy(saved: SavedEntry, live: States) -> SavedEntry:
    """Arrays on a GPU go through the host, unless they are the live ones and can stay."""
    entry, mine = dict(saved.entry), live.get(saved.param, {})
    for key, value in entry.items():
        if key not in schema.KEYS:
            entry[key] = copy.deepcopy(value)
        elif shards.local(value).is_cuda and value is not dict(mine).get(key):
            entry[key] = shards.sharded_like(saved.param, shards.local_array(value).cpu())
    if saved.steps is not None:
        entry["step"] = saved.steps
    return saved._replace(entry=entry)


def _place(saved: SavedEntry, group: Group, state: States, store: Store, profile: Profile) -> None:
    """Converts a checked entry on the host if it needs that, and then moves it."""
    param, entry = saved.param, saved.entry
    if not _is_ready(param, entry, group):
        wanted = Wanted(param, entry, _has_maximum(entry, group), Precision(), None, saved.decode)
        (entry,) = store.prepare([wanted], profile)
        # The old arrays may be on the GPU, where there is no room for both.
        state[param] = entry
        del saved, wanted
        device = shards.local(param).device
        with torch.inference_mode(False):
            for key in filter(entry.__contains__, schema.KEYS):
                entry[key] = shards.sharded_like(param, shards.local_array(entry[key]).to(device))
    state[param] = entry
