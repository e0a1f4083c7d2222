"""The arguments of `overlap()`, and where it has to refuse."""

from typing import Any, NamedTuple

from torch import nn

from hostadam import _options
from hostadam._options import Group
from hostadam._torch import shards

BYTES_IN_FLIGHT = 512 << 20


class Settings(NamedTuple):
    # 0 if no update may start early.
    micro_batches: int
    offload_gradients: bool
    bytes_in_flight: int


def is_replicated(model: nn.Module) -> bool:
    """DDP reduces `.grad` in place when backward ends, so no gradient can leave before that."""
    return any(
        isinstance(module, nn.parallel.DistributedDataParallel)
        or any(kind.__name__ == "DDP" for kind in type(module).__mro__)  # torch's replicate()
        for module in model.modules()
    )


def checked(
    model: Any,
    groups: list[Group],
    clips: bool,
    micro_batches: Any,
    offload_gradients: Any,
    bytes_in_flight: Any,
) -> Settings:
    if not isinstance(model, nn.Module):
        raise TypeError(f"overlap() takes the model, or None, but got a {type(model).__name__}")
    params = [param for group in groups for param in group["params"]]
    if any(map(shards.is_fsdp1, params)):
        raise ValueError(
            "hostadam cannot overlap under FSDP1, whose hooks see unreduced gradients; use FSDP2"
        )
    if any(hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in model.parameters()):
        raise ValueError(
            "hostadam cannot overlap under DeepSpeed, which moves the gradients itself and reads "
            "the weights as soon as step() returns"
        )
    if params and not set(map(id, params)) & set(map(id, model.parameters())):
        raise ValueError("the model given to overlap() has none of this optimizer's parameters")

    count = _options.positive_integer(micro_batches, "micro_batches") or 0
    offloads = _options.flag("offload_gradients", offload_gradients) and not is_replicated(model)
    if count and (clips or not offloads):
        reason = (
            "max_grad_norm needs every gradient first"
            if clips
            else "gradients that stay on their device, as under DDP, are final only at step()"
        )
        raise ValueError(f"micro_batches starts updates during backward, but {reason}")
    budget = _options.positive_integer(bytes_in_flight, "bytes_in_flight", below=2**63)
    return Settings(count, offloads, budget or BYTES_IN_FLIGHT)
