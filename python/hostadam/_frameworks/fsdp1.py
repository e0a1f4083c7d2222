"""FSDP1's conversions between an optimizer's state and a checkpoint.

FSDP1 does them on the GPU, where it holds at least a unit's state and often the whole model's.
Here they are done on the host, and no more than a parameter's worth crosses the GPU at a time.
"""

import contextlib
import functools
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hostadam._frameworks import table
from hostadam._frameworks.distributed_checkpoint import gather_on_the_host
from hostadam._frameworks.patching import Function, around, replaced
from hostadam._optim import attach
from hostadam._optim.attach import ours
from hostadam._torch import layouts, shards

_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"
_CONVERSIONS = "torch.distributed.fsdp._optim_utils"
_SLICE_NUMEL = 1 << 23
_DIST, _CHUNK, _CHUNK_DTENSOR, _BROADCAST, _GATHER = (
    table.uses(_CONVERSIONS, name, "to keep our state on the host during one save or load")
    for name in (
        *("dist", "_ext_chunk_tensor", "_ext_chunk_dtensor"),
        *("_broadcast_state", "_gather_state_dict"),
    )
)


def _returning_to_the_host(function: Function, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    return result.cpu() if isinstance(result, Tensor) else result


def _all_gather_in_slices(
    buffer: Tensor, all_gather: Function, whole: Tensor, shard: Tensor, group: Any, **more: Any
) -> None:
    """Gathers host tensors through `buffer`, since NCCL takes only GPU tensors."""
    # FSDP1 reuses `whole` for the next moment, and counts on `.cpu()` to have copied the last.
    whole.data = torch.empty_like(whole)
    ranks, buffer = dist.get_world_size(group), buffer.view(whole.dtype)
    length = buffer.numel() // ranks
    slices = zip(shard.split(length), whole.view(ranks, -1).split(length, dim=1), strict=True)
    for mine, everyones in slices:
        rows = buffer[: everyones.numel()].view_as(everyones)
        all_gather(rows.view(-1), rows[dist.get_rank(group)].copy_(mine), group=group, **more)
        everyones.copy_(rows)


def _own_storage(value: Any) -> Any:
    """A view would be saved with its whole unit, which Lightning would read once for each view."""
    is_plain = isinstance(value, Tensor) and not layouts.is_opaque(value)
    is_view = is_plain and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if is_view else value


def _save_on_the_host(save: Function, units: list[Any], arguments: dict[str, Any]) -> Any:
    device = units[0].compute_device
    flat_params = (unit._flat_param for unit in units if unit._flat_param is not None)
    largest = max((numel for flat in flat_params for numel in flat._numels), default=0)
    slice_numel = max(min(largest, _SLICE_NUMEL), dist.get_world_size())
    buffer = torch.empty(slice_numel, dtype=torch.float32, device=device)
    # This is a copy of torch.distributed, so that only the conversions see the change. Which of
    # the two names they call depends on the version of torch.
    collectives = SimpleNamespace(**vars(dist))
    for name in vars(dist).keys() & {"all_gather_into_tensor", "all_gather_single"}:
        around(collectives, name, functools.partial(_all_gather_in_slices, buffer))

    def take_this_ranks_chunk(chunk: Function, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A sharded tensor can be built only on its group's device."""
        return chunk(value.to(device), *args, **kwargs).cpu()

    # FSDP1 converts on each unit's `compute_device`, which is made the CPU below. Its lazy
    # initialization must see the real device, so this call runs it first.
    for unit in units:
        unit.check_is_root()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_DIST.replaced(collectives))
        for unit in units:
            stack.enter_context(replaced(unit, "compute_device", torch.device("cpu")))
        for row in (_CHUNK, _CHUNK_DTENSOR):
            stack.enter_context(row.wrapped(take_this_ranks_chunk))
        state_dict = save(**{**arguments, "cpu_offload": True})

    state = state_dict.get("state", {})
    for name, entry in state.items():
        if isinstance(entry, dict):
            state[name] = {key: _own_storage(value) for key, value in entry.items()}
    return state_dict


# Every public method that converts state calls one of these two, with keywords.
@table.wraps(_FSDP, "_optim_state_dict", "to gather the state on the host")
def save_on_the_host(save: Function, *args: Any, **kwargs: Any) -> Any:
    if args or ours(kwargs.get("optim")) is None:
        return save(*args, **kwargs)
    units = sys.modules[_FSDP].FullyShardedDataParallel.fsdp_modules(kwargs["model"])
    return _save_on_the_host(save, units, kwargs)


@table.wraps(
    _FSDP,
    "FullyShardedDataParallel._optim_state_dict_to_load_impl",
    "to scatter the state on the host",
)
def load_on_the_host(load: Function, *args: Any, **kwargs: Any) -> Any:
    if ours(kwargs.get("optim")) is None:
        return load(*args, **kwargs)
    with _BROADCAST.wrapped(_returning_to_the_host), _GATHER.wrapped(gather_on_the_host):
        return load(*args, **kwargs)


@table.wraps(
    "torch.distributed.checkpoint.optimizer",
    "_create_chunk_sharded_tensor",
    "to read FSDP1's shards onto the host",
)
def read_onto_the_host(create: Function, *args: Any, **kwargs: Any) -> Any:
    """`load_sharded_optimizer_state_dict`, which Lightning calls, reads every shard onto the
    GPU. It is not told the optimizer, so this goes by whether one of ours is under FSDP1."""
    groups = (group for optimizer in attach.live_optimizers() for group in optimizer.param_groups)
    is_for_us = any(shards.is_fsdp1(param) for group in groups for param in group["params"])
    tensor = create(*args, **kwargs)
    return tensor.cpu() if is_for_us else tensor
