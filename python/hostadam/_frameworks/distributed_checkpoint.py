"""torch.distributed.checkpoint's state dicts.

Collectives run on the GPU, and torch leaves each result there until it has the whole state. Here
each one returns to the host before the next begins.
"""

import sys
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from hostadam._frameworks import table
from hostadam._frameworks.patching import Function, wrapped
from hostadam._optim import attach
from hostadam._optim.attach import ours
from hostadam._torch import shards

_MODULE = "torch.distributed.checkpoint.state_dict"


def _is_sharded_on_the_host(value: Any) -> bool:
    return shards.is_dtensor(value) and shards.local(value).is_cpu


def gather_on_the_host(gather: Function, state_dict: dict[str, Any], **options: Any) -> Any:
    """Wraps torch's `_gather_state_dict`, which leaves a gathered DTensor on its mesh's device."""

    def whole(value: Tensor) -> Any:
        if options.get("cpu_offload") or not _is_sharded_on_the_host(value):
            return value
        return gather({"value": value}, **{**options, "cpu_offload": True})["value"]

    return gather(tree_map_only(Tensor, whole, state_dict), **options)


def _distribute_on_the_host(
    distribute: Function, full: dict[str, Any], local: dict[str, Any], **options: Any
) -> None:
    """Wraps torch's `_distribute_state_dict`, which leaves each shard on its mesh's device."""
    for key, value in full.items():
        belongs_on_the_host = _is_sharded_on_the_host(local.get(key))
        distribute({key: value}, local, **options)
        if belongs_on_the_host:
            local[key] = local[key].cpu()


@table.wraps(_MODULE, "_init_optim_state", "to create the state without gradients on the GPU")
def without_gradients(initialize: Function, optim: Any) -> None:
    if (optimizer := ours(optim)) is None:
        initialize(optim)
    else:
        attach.create_state(optimizer)


@table.wraps(_MODULE, "_get_optim_state_dict", "to gather the state on the host")
@table.wraps(_MODULE, "_load_optim_state_dict", "to scatter the state on the host")
def on_the_host(convert: Function, model: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(ours, optimizers)):
        return convert(model, optimizers, *args, **kwargs)
    module = sys.modules[_MODULE]
    with (
        wrapped(module, "_gather_state_dict", gather_on_the_host),
        wrapped(module, "_distribute_state_dict", _distribute_on_the_host),
    ):
        return convert(model, optimizers, *args, **kwargs)
