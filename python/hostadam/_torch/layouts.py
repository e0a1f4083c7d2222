"""Which tensors the kernel can take as a weight or a gradient, and why not the others."""

import functools
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def describe(group: Mapping[str, Any], group_index: int, param: Tensor) -> str:
    """Names a parameter for a message, by its own name if the optimizer was given names."""
    position = next(i for i, p in enumerate(group["params"]) if p is param)
    # DeepSpeed replaces a group's parameters and leaves their names.
    if len(group.get("param_names", ())) == len(group["params"]):
        return f"parameter {group['param_names'][position]!r}"
    shape = "" if param.is_nested else f" (shape {list(param.shape)})"
    return f"parameter {position} of group {group_index}{shape}"


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Returns contiguous strides that keep the order of the tensor's dimensions in memory."""
    return _dense_strides(tensor.shape, tensor.stride())


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    covered = 1
    for dim in sorted(range(len(shape)), key=lambda d: (order[d], -d)):
        strides[dim] = covered
        covered *= max(shape[dim], 1)
    return tuple(strides)


def has_strides(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    if tensor.stride() == strides:
        return True
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() == 0 or all(size == 1 or a == b for size, a, b in pairs)


def restrided(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Returns `tensor` if it has these strides, and otherwise a copy on the same device."""
    if has_strides(tensor, strides) and not tensor.is_neg():
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _extent_bytes(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return (sum((size - 1) * stride for size, stride in pairs) + 1) * tensor.element_size()


def share_memory(tensors: list[Tensor]) -> bool:
    readable = (t for t in tensors if not unreadable(t) and t.numel())
    ranges = sorted((t.data_ptr(), _extent_bytes(t)) for t in readable)
    return any(start + size > following for (start, size), (following, _) in pairwise(ranges))


def _has_memory(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return True
    needed = int(tensor.storage_offset()) * tensor.element_size() + _extent_bytes(tensor)
    return tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() >= needed


def is_opaque(tensor: Tensor) -> bool:
    """Whether the tensor is a subclass that defines its own operators, as quantized ones do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def unreadable(tensor: Tensor) -> str | None:
    """Says why the tensor's values cannot be copied, in words that follow its name."""
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        return f"is {kind}; only dense tensors are supported"
    if tensor.is_meta:
        return "is on the meta device and has no values"
    if is_opaque(tensor):
        return f"is a {type(tensor).__name__}, which has no memory of its own"
    if not _has_memory(tensor):
        return "has had its storage freed"
    return None


def _unsupported(tensor: Tensor) -> str | None:
    if problem := unreadable(tensor):
        return problem
    if tensor.dtype not in KERNEL_DTYPES:
        return f"has dtype {tensor.dtype}; supported are float32, bfloat16 and float16"
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        return f"is on {tensor.device}; supported are the CPU and NVIDIA GPUs"
    return None


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def check_pair(weight: Tensor, grad: Tensor, is_offloaded: bool = False) -> None:
    """Raises ValueError with the cause unless the pair can be stepped, perhaps as copies."""
    if problem := _unsupported(weight):
        raise ValueError(f"it {problem}")
    if problem := _unsupported(grad):
        raise ValueError(f"its gradient {problem}")
    if grad.shape != weight.shape:
        raise ValueError(f"its gradient has shape {list(grad.shape)}, not {list(weight.shape)}")
    if grad.device != weight.device and not is_offloaded:
        raise ValueError(f"it is on {weight.device}, but its gradient is on {grad.device}")
    if overlaps_itself(weight):
        raise ValueError(f"its elements share memory (strides {list(weight.stride())})")
