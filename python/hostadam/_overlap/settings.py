"""The arguments of `overlap()`, and where it has to refuse."""

from typing import Any, NamedTuple

from torch import nn

from hostadam import _options
from hostadam._options import Group
from hostadam._overlap import replicas
from hostadam._torch import shards

BYTES_IN_FLIGHT = 512 << 20
UNDER_FSDP1 = "hostadam cannot overlap under FSDP1, whose hooks see unreduced gradients; use FSDP2"


class Settings(NamedTuple):
    # It is 0 if no update may start early.
    micro_batches: int = 0
    offload_gradients: bool = True
    bytes_in_flight: int = BYTES_IN_FLIGHT
    # The constructor's `overlap=True` gives way to a framework that rules overlap out.
    is_optional: bool = False


def _check_model(model: Any, groups: list[Group]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"overlap() takes the model, or None, but got a {type(model).__name__}")
    if any(hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in model.parameters()):
        raise ValueError(
            "hostadam: under DeepSpeed, overlap with hostadam.deepspeed.enable(overlap=True)"
        )
    params = {id(param) for group in groups for param in group["params"]}
    if params and params.isdisjoint(map(id, model.parameters())):
        raise ValueError("the model given to overlap() has none of this optimizer's parameters")
    replicas.add_all_in(model)


def checked(
    model: Any,
    groups: list[Group],
    clips: bool,
    micro_batches: Any,
    offload_gradients: Any,
    bytes_in_flight: Any,
) -> Settings:
    params = [param for group in groups for param in group["params"]]
    if any(map(shards.is_fsdp1, params)):
        raise ValueError(UNDER_FSDP1)
    if model is not True:
        _check_model(model, groups)
    count = _options.positive_integer(micro_batches, "micro_batches") or 0
    offloads = _options.flag("offload_gradients", offload_gradients)
    if count and (clips or not offloads or any(map(replicas.is_replicated, params))):
        reason = (
            "max_grad_norm needs every gradient first"
            if clips
            else "gradients that stay on their device, as under DDP, are final only at step()"
        )
        raise ValueError(f"micro_batches starts updates during backward, but {reason}")
    budget = _options.positive_integer(bytes_in_flight, "bytes_in_flight", below=2**63)
    return Settings(count, offloads, budget or BYTES_IN_FLIGHT)
