"""torch.distributed.checkpoint's state dicts.

Collectives run on the GPU, and torch leaves each result there until it has the whole state. Here
each one returns to the host before the next begins.
"""

from types import ModuleType
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from hostadam import _moments, _shards, _state
from hostadam._integrations.patching import Function, around, ours, wrapped
from hostadam._optimizer import Adam
from hostadam._pool import Placement


def _is_sharded_on_the_host(value: Any) -> bool:
    return _shards.is_dtensor(value) and _shards.local(value).is_cpu


def gather_on_the_host(gather: Function, state_dict: dict[str, Any], **options: Any) -> Any:
    """For torch's `_gather_state_dict`, which leaves a gathered DTensor on its mesh's device."""

    def whole(value: Tensor) -> Any:
        if options.get("cpu_offload") or not _is_sharded_on_the_host(value):
            return value
        return gather({"value": value}, **{**options, "cpu_offload": True})["value"]

    return gather(tree_map_only(Tensor, whole, state_dict), **options)


def _distribute_on_the_host(
    distribute: Function, full: dict[str, Any], local: dict[str, Any], **options: Any
) -> None:
    """For torch's `_distribute_state_dict`, which leaves each shard on its mesh's device."""
    for key, value in full.items():
        belongs_on_the_host = _is_sharded_on_the_host(local.get(key))
        distribute({key: value}, local, **options)
        if belongs_on_the_host:
            local[key] = local[key].cpu()


def create_state(optimizer: Adam) -> None:
    """Gives a new optimizer the state that a load can fill. torch would step on zero gradients,
    which it allocates on the GPU beside its copy of the weights."""
    runtime = optimizer._runtime
    with runtime.exclusive(optimizer.state):
        if optimizer.state:
            return
        states, placements = {}, []
        for group in optimizer.param_groups:
            state_dtype = _moments.of_group(group)
            for param in (param for param in group["params"] if param.requires_grad):
                _moments.check_shardable(param, state_dtype)
                state = states[param] = {"step": _state.counter(0, runtime.int_steps, param)}
                arrays = _state.arrays(param, state, group["amsgrad"], state_dtype)
                placements += [Placement(state, array, None) for array in arrays]
        runtime.pool.place(placements)
        optimizer.state.update(states)


def patch(module: ModuleType) -> None:
    @around(module, "_init_optim_state")
    def without_gradients(initialize: Function, optim: Any) -> None:
        if (optimizer := ours(optim)) is None:
            initialize(optim)
        else:
            create_state(optimizer)

    @around(module, "_get_optim_state_dict")
    @around(module, "_load_optim_state_dict")
    def on_the_host(
        convert: Function, model: Any, optimizers: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not any(map(ours, optimizers)):
            return convert(model, optimizers, *args, **kwargs)
        with (
            wrapped(module, "_gather_state_dict", gather_on_the_host),
            wrapped(module, "_distribute_state_dict", _distribute_on_the_host),
        ):
            return convert(model, optimizers, *args, **kwargs)
