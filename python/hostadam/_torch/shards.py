"""Sharded and wrapped parameters. The kernel sees only the plain tensor inside them."""

import dataclasses
import sys
from typing import Any, cast

import torch
from torch import Tensor

from hostadam._torch import layouts

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
FSDP1_MODULE, FSDP1_MARK = "torch.distributed.fsdp._common_utils", "FSDP_FLATTENED"
# torchao's float8 weight keeps this beside its values, and computes it again after each step.
_DERIVED_TENSORS = {"_precomputed_scale"}


def is_dtensor(tensor: Tensor) -> bool:
    # Importing the class takes seconds, and there is no DTensor until someone else has.
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_fsdp1(param: Tensor) -> bool:
    """The patch table checks that FSDP1 still has this name for its mark."""
    mark = getattr(sys.modules.get(FSDP1_MODULE), FSDP1_MARK, None)
    return mark is not None and bool(getattr(param, mark, False))


def is_sharded(param: Tensor) -> bool:
    return is_dtensor(param) or is_fsdp1(param)


def has_rows_in_multiples_of(param: Any, length: int) -> bool:
    """Whether on every rank each row of this DTensor is contiguous and a multiple of `length`.

    The number of ranks that share the first dimension, as FSDP2's do, never changes the answer.
    """
    if param.ndim < 2 or not param.is_contiguous():
        return False
    for count, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if getattr(placement, "dim", None) == param.ndim - 1:
            length *= count
    return bool(param.shape[-1] % length == 0)


def _unwrapped(wrapper: Any) -> Any:
    names = set(wrapper.__tensor_flatten__()[0]) - _DERIVED_TENSORS
    if len(names) != 1:
        return wrapper
    inner = local(getattr(wrapper, names.pop()))
    return inner if (inner.shape, inner.dtype) == (wrapper.shape, wrapper.dtype) else wrapper


def local(value: Any) -> Any:
    """Returns this rank's part of a DTensor, or the one dense tensor that a subclass wraps.

    Anything else is returned as it is.
    """
    if type(value) in PLAIN_TYPES:
        return value
    part = value._local_tensor if is_dtensor(value) else value
    # The result of a collective may not have arrived yet.
    if hasattr(part, "trigger_wait"):
        return part.trigger_wait()
    return _unwrapped(part) if hasattr(part, "__tensor_flatten__") else part


def is_delegated(param: Tensor) -> bool:
    """Whether the kernel cannot update this parameter, although torch can."""
    return param.dtype == torch.float64 or param.is_complex() or layouts.is_opaque(local(param))


def is_byte_pairs(value: Tensor) -> bool:
    """Neither NCCL nor gloo can gather int16, so a DTensor holds it as pairs of uint8."""
    return value.dtype == torch.uint8 and value.shape[-1:] == (2,) and value.stride(-1) == 1


def as_byte_pairs(value: Tensor) -> Tensor:
    return value.unsqueeze(-1).view(torch.uint8) if value.dtype == torch.int16 else value


def local_array(value: Any) -> Any:
    """Returns a state tensor as the kernel reads it. This undoes `sharded_like` without a copy."""
    part = local(value)
    if isinstance(part, Tensor) and is_byte_pairs(part):
        return part.view(torch.int16).squeeze(-1)
    return part


def local_state(state: Any) -> Any:
    """Returns `state`, or a copy with this rank's parts and the same `step` if it has DTensors."""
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
        part = as_byte_pairs(part)
        stride = (*(2 * step for step in meta.stride), 1)
        meta = meta._replace(shape=torch.Size([*meta.shape, 2]), stride=stride)
    meta = meta._replace(dtype=part.dtype)
    # DTensor.from_local would move the part to the mesh's device.
    return DTensor(part, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)


def with_shorter_rows(param: Any, factor: int) -> Tensor:
    """Returns a DTensor without values, sharded like `param`, whose last dimension is divided."""
    from torch.distributed.tensor import DTensor

    whole, part = (
        torch.empty(*tensor.shape[:-1], tensor.shape[-1] // factor, device="meta")
        for tensor in (param, local(param))
    )
    meta = param._spec.tensor_meta._replace(
        shape=whole.shape, stride=whole.stride(), dtype=whole.dtype
    )
    return DTensor(part, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)


def in_form_for(param: Tensor, value: Any) -> Tensor:
    """Returns the same memory, as a DTensor only if the parameter is one."""
    if is_dtensor(value) and is_dtensor(param) and type(value._local_tensor) in PLAIN_TYPES:
        return cast(Tensor, value)
    return sharded_like(param, local_array(value))


def mismatch(value: Any, param: Any) -> str | None:
    """Says why `value`, which has the parameter's shape, is not the same part of it here."""
    placed_apart = is_dtensor(value) and is_dtensor(param) and value.placements != param.placements
    if placed_apart or local_array(value).shape != local(param).shape:
        ours, theirs = (getattr(t, "placements", "not sharded") for t in (value, param))
        return f"is {ours}, and the parameter {theirs}; use torch.distributed.checkpoint to reshard"
    return None
