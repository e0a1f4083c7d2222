"""torch.distributed.checkpoint's state dicts.

Collectives run on the GPU, and torch leaves each result there until it has the whole state. Here
each one returns to the host before the next begins.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hostadam._frameworks import table, takeover
from hostadam._frameworks.patching import Function
from hostadam._optim import attach
from hostadam._optim.adam import Adam
from hostadam._optim.attach import ours
from hostadam._options import Precision
from hostadam._state import schema
from hostadam._state.schema import State
from hostadam._torch import shards

_MODULE = "torch.distributed.checkpoint.state_dict"
_GATHER, _DISTRIBUTE, _GET = (
    table.uses(_MODULE, name, "to keep our state on the host during one save or load")
    for name in ("_gather_state_dict", "_distribute_state_dict", "_get_optim_state_dict")
)


def _is_sharded_on_the_host(value: Any) -> bool:
    return shards.is_dtensor(value) and shards.local(value).is_cpu


def gather_on_the_host(gather: Function, state_dict: dict[str, Any], **options: Any) -> Any:
    """Wraps torch's `_gather_state_dict`, which leaves a gathered DTensor on its mesh's device."""

    def whole(value: Tensor) -> Any:
        if options.get("cpu_offload") or not shards.is_dtensor(value):
            return value
        return gather({"value": value}, **{**options, "cpu_offload": True})["value"]

    return gather(tree_map_only(Tensor, whole, state_dict), **options)


def _distribute_on_the_host(
    distribute: Function, full: dict[str, Any], local: dict[str, Any], **options: Any
) -> None:
    """Wraps torch's `_distribute_state_dict`, which leaves each shard on its mesh's device."""
    # The caller adds the other keys, such as another format's options, and fails if they are there.
    for key in filter(local.__contains__, full):
        belongs_on_the_host = _is_sharded_on_the_host(local[key])
        distribute({key: full[key]}, local, **options)
        if belongs_on_the_host:
            local[key] = local[key].cpu()


def _in_format(entry: State, param: Tensor, precision: Precision) -> State:
    """Returns a whole entry with the keys of a format, and with no int16 for collectives."""
    keys = {array.key for array in schema.arrays(param, {}, True, precision)}
    if not keys.issuperset(entry.keys() & set(schema.KEYS)):
        # The pages of this weight are never touched.
        whole = torch.empty(param.shape, dtype=param.dtype, device="cpu")
        with takeover.suspended():
            converter = Adam([whole], **precision._asdict())
        converter.load_state_dict({**converter.state_dict(), "state": {0: entry}})
        entry = converter.state_dict()["state"][0]
    return {
        key: shards.as_byte_pairs(value) if key in schema.INTEGER_DTYPES else value
        for key, value in schema.with_scales_shaped_for(param, entry).items()
    }


def _converted(state: dict[Any, Any], optimizer: Adam, names: dict[Any, Any]) -> dict[Any, Any]:
    """torch copies a full state dict key by key over the optimizer's own. An array of another
    format would be left beside the zeros that it was meant to replace."""
    attach.create_state(optimizer)
    state, own = dict(state), optimizer.state_dict()
    for group, numbered in zip(optimizer.param_groups, own["param_groups"], strict=True):
        for param, number in zip(group["params"], numbered["params"], strict=True):
            if number in own["state"] and not shards.is_delegated(param):
                precision = schema.precision_of(own["state"][number], Precision.of(group))
                for name in filter(state.__contains__, names[param]):
                    state[name] = _in_format(state[name], param, precision)
    return state


def _own_on_the_host(get: Function, model: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
    """A full state dict is copied over this one, which torch demands to be on a single device."""
    own = get(model, optimizers, *args, **kwargs)
    if not any(map(ours, optimizers)):
        return own
    # `.cpu()` of the state on the host would be a snapshot, which the first write would copy.
    return tree_map_only(Tensor, lambda value: value if value.is_cpu else value.cpu(), own)


@table.wraps(_MODULE, "_init_optim_state", "to create the state without gradients on the GPU")
def without_gradients(initialize: Function, optim: Any, *args: Any, **kwargs: Any) -> None:
    if (optimizer := ours(optim)) is None:
        initialize(optim, *args, **kwargs)
    else:
        attach.create_state(optimizer)


@table.wraps(_MODULE, "_get_optim_state_dict", "to gather the state on the host")
def on_the_host(convert: Function, model: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(ours, optimizers)):
        return convert(model, optimizers, *args, **kwargs)
    with _GATHER.wrapped(gather_on_the_host), _DISTRIBUTE.wrapped(_distribute_on_the_host):
        return convert(model, optimizers, *args, **kwargs)


@table.wraps(_MODULE, "_load_optim_state_dict", "to convert and scatter the state on the host")
def load(
    original: Function,
    model: Any,
    optimizers: Any,
    state_dict: Any,
    info: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    if info.full_state_dict and not info.fsdp_modules and "state" in (state_dict or {}):
        for optimizer in filter(None, map(ours, optimizers)):
            state = _converted(state_dict["state"], optimizer, info.fqn_param_mapping)
            state_dict = {**state_dict, "state": state}
    with _GET.wrapped(_own_on_the_host):
        on_the_host(original, model, optimizers, state_dict, info, *args, **kwargs)
