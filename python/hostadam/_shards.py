"""Sharded parameters. The engine sees only this rank's part of a DTensor."""

import dataclasses
from typing import Any

from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    # By attribute, since importing the class takes seconds.
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def is_sharded(param: Tensor) -> bool:
    """Whether FSDP, of either version, or tensor parallelism manages the parameter."""
    return is_dtensor(param) or getattr(param, "_fsdp_flattened", False)


def local(value: Any) -> Any:
    """This rank's part of a DTensor; anything else as it is."""
    part = getattr(value, "_local_tensor", value)
    # The result of a collective may not have arrived yet.
    return part.trigger_wait() if hasattr(part, "trigger_wait") else part


def local_state(state: Any) -> Any:
    """`state` itself unless it holds DTensors; then a copy that shares its `step` tensor."""
    if not isinstance(state, dict) or not any(map(is_dtensor, state.values())):
        return state
    # The engine would count an int in the copy, so it is sent back to be made a tensor.
    return {k: local(v) for k, v in state.items() if k != "step" or isinstance(v, Tensor)}


def local_grad(param: Any, grad: Any) -> Any:
    """Tensor parallelism may leave a gradient as partial sums, or sharded another way."""
    if is_dtensor(param) and is_dtensor(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad)


def sharded_like(param: Any, part: Tensor) -> Tensor:
    """State must be a DTensor where its parameter is: checkpoints take plain tensors for replicas,
    and keep one rank's."""
    if not is_dtensor(param):
        return part
    from torch.distributed.tensor import DTensor

    meta = param._spec.tensor_meta._replace(dtype=part.dtype)
    # DTensor.from_local would move the part to the mesh's device.
    return DTensor(part, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)


def mismatch(value: Any, param: Any) -> str | None:
    """Why `value`, of the parameter's shape, does not hold the same part of it on this rank."""
    placed_apart = is_dtensor(value) and is_dtensor(param) and value.placements != param.placements
    if placed_apart or local(value).shape != local(param).shape:
        ours, theirs = (getattr(t, "placements", "not sharded") for t in (value, param))
        return f"is {ours}, and the parameter {theirs}; use torch.distributed.checkpoint to reshard"
    return None
