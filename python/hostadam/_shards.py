"""Sharded parameters. The engine sees only this rank's part of a DTensor."""

import dataclasses
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    # By attribute, since importing the class takes seconds.
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def is_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def is_sharded(param: Tensor) -> bool:
    return is_dtensor(param) or is_fsdp1(param)


def local(value: Any) -> Any:
    """This rank's part of a DTensor; anything else as it is."""
    part = getattr(value, "_local_tensor", value)
    # The result of a collective may not have arrived yet.
    return part.trigger_wait() if hasattr(part, "trigger_wait") else part


def is_byte_pairs(value: Tensor) -> bool:
    """Neither NCCL nor gloo can gather int16, so a DTensor holds it as pairs of uint8."""
    return value.dtype == torch.uint8 and value.shape[-1:] == (2,) and value.stride(-1) == 1


def local_array(value: Any) -> Any:
    """A state entry as the kernel reads it. This undoes `sharded_like`, and copies nothing."""
    part = local(value)
    if isinstance(part, Tensor) and is_byte_pairs(part):
        return part.view(torch.int16).squeeze(-1)
    return part


def local_state(state: Any) -> Any:
    """`state` itself unless it holds DTensors; then a copy that shares its `step` tensor."""
    if not isinstance(state, dict) or not any(map(is_dtensor, state.values())):
        return state
    # The engine would count an int in the copy, so it is sent back to be made a tensor.
    return {k: local_array(v) for k, v in state.items() if k != "step" or isinstance(v, Tensor)}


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

    meta = param._spec.tensor_meta
    if part.dtype == torch.int16:
        part = part.unsqueeze(-1).view(torch.uint8)
        stride = (*(2 * step for step in meta.stride), 1)
        meta = meta._replace(shape=torch.Size([*meta.shape, 2]), stride=stride)
    meta = meta._replace(dtype=part.dtype)
    # DTensor.from_local would move the part to the mesh's device.
    return DTensor(part, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)


def in_form_for(param: Tensor, value: Tensor) -> Tensor:
    """The same memory, as a DTensor only if the parameter is one."""
    if is_dtensor(value) == is_dtensor(param) and (is_dtensor(value) or not is_byte_pairs(value)):
        return value
    return sharded_like(param, local_array(value))


def mismatch(value: Any, param: Any) -> str | None:
    """Why `value`, of the parameter's shape, does not hold the same part of it on this rank."""
    placed_apart = is_dtensor(value) and is_dtensor(param) and value.placements != param.placements
    if placed_apart or local_array(value).shape != local(param).shape:
        ours, theirs = (getattr(t, "placements", "not sharded") for t in (value, param))
        return f"is {ours}, and the parameter {theirs}; use torch.distributed.checkpoint to reshard"
    return None
