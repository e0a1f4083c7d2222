"""Per-parameter state: which tensors it holds, and how they get into the pool."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core, _shards, _tensors
from hostadam._options import number

State = dict[str, Any]

REQUIRED = ("step", "exp_avg", "exp_avg_sq")
ARRAY_DTYPES = {
    "exp_avg": torch.float32,
    "exp_avg_sq": torch.float32,
    "max_exp_avg_sq": torch.float32,
    "remainder": torch.int16,
    "master": torch.float32,
}


class Placement(NamedTuple):
    """`state[key]` is to be a pooled tensor laid out like `weight`, holding `source` or zeros."""

    state: State
    key: str
    weight: Tensor
    source: Tensor | None

    @property
    def nbytes(self) -> int:
        return int(_shards.local(self.weight).numel()) * ARRAY_DTYPES[self.key].itemsize


def array_keys(weight: Tensor, state: Mapping[str, Any], amsgrad: bool) -> list[str]:
    keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if amsgrad else ["exp_avg", "exp_avg_sq"]
    # FSDP1 saves a parameter's state only if all of it has one dtype.
    can_split = "remainder" in state or not _shards.is_fsdp1(weight)
    if weight.dtype == torch.bfloat16 and "master" not in state and can_split:
        return [*keys, "remainder"]
    return keys if weight.dtype == torch.float32 else [*keys, "master"]


def _was_cast(key: str, value: Tensor) -> bool:
    return key == "remainder" and _shards.local_array(value).dtype != torch.int16


def check(state: Any, weight: Tensor) -> None:
    """Raises ValueError with the cause unless `state` is empty or can be converted for `weight`."""
    if not isinstance(state, dict):
        raise ValueError(f"its state is a {type(state).__name__}, not a dict")
    if not state:
        return
    if missing := [key for key in REQUIRED if key not in state]:
        raise ValueError(f"its state lacks {', '.join(missing)}; it has {list(state)}")
    if isinstance(state["step"], Tensor) and (problem := _tensors.unreadable(state["step"])):
        raise ValueError(f"its step {problem}")
    steps = number("its step", state["step"])
    if not (math.isfinite(steps) and steps.is_integer() and 0 <= steps < 2**61):
        raise ValueError(f"its step is {steps}, not a count")

    for key in ARRAY_DTYPES.keys() & state.keys():
        value = state[key]
        if not isinstance(value, Tensor):
            raise ValueError(f"its {key} is a {type(value).__name__}, not a tensor")
        if problem := _tensors.unreadable(_shards.local(value)):
            raise ValueError(f"its {key} {problem}")
        # Also after a cast, which makes the remainder worthless but the checkpoint no less valid.
        paired = key == "remainder" and value.shape == (*weight.shape, 2)
        if value.shape != weight.shape and not paired:
            raise ValueError(f"its {key} has shape {list(value.shape)}, not {list(weight.shape)}")
        if not _was_cast(key, value) and (problem := _shards.mismatch(value, weight)):
            raise ValueError(f"its {key} {problem}")
        if key != "remainder" and not value.is_floating_point():
            raise ValueError(f"its {key} has dtype {value.dtype}, not a floating-point one")


def counter(steps: Any, as_int: bool, param: Tensor) -> Tensor | int:
    """DeepSpeed's checkpoints need an int, and FSDP's a tensor."""
    count = number("step", steps)
    if as_int and not _shards.is_sharded(param):
        return int(count)
    return torch.full((), count, dtype=torch.float32, device="cpu")


def is_usable(value: Tensor, key: str, weight: Tensor) -> bool:
    """Whether the kernel can update `value` where it is."""
    value, weight = _shards.local_array(value), _shards.local(weight)
    return (
        value.is_cpu
        and value.dtype == ARRAY_DTYPES[key]
        and _tensors.has_strides(value, _tensors.dense_strides(weight))
    )


def source_of(state: Mapping[str, Any], key: str) -> Tensor | None:
    """The values to start `key` from, or None for zeros."""
    value: Tensor | None = state.get(key)
    if value is not None and _was_cast(key, value):
        warnings.warn(
            f"hostadam: the low bits of bf16 weights came back cast to {value.dtype} and were "
            "dropped; training continues from the bf16 values",
            stacklevel=1,
        )
        return None
    return value


def reserve(placements: Sequence[Placement]) -> list[_core.Block]:
    """Address space for each placement. This is the part that can raise MemoryError."""
    return _core.allocate_blocks([placement.nbytes for placement in placements])


def fill(
    placements: Sequence[Placement], blocks: Sequence[_core.Block], engine: _core.Engine
) -> None:
    """Gives each placement's state its tensor. Each has a storage of its own, so that saving one
    does not write a whole slab."""
    engine.first_touch(blocks)
    # State made under inference mode could never be edited outside it.
    with torch.inference_mode(False), torch.no_grad():
        for (state, key, param, source), block in zip(placements, blocks, strict=True):
            weight = _shards.local(param)
            if weight.numel() == 0:
                tensor = torch.empty(weight.shape, dtype=ARRAY_DTYPES[key], device="cpu")
            else:
                flat = torch.frombuffer(block, dtype=ARRAY_DTYPES[key])
                tensor = flat.as_strided_(weight.shape, _tensors.dense_strides(weight))
            if source is not None:
                tensor.copy_(_shards.local_array(source))
            state[key] = _shards.sharded_like(param, tensor)


def is_pooled(value: Tensor) -> bool:
    return _core.is_pooled(_shards.local(value).data_ptr())


def place(placements: Sequence[Placement], engine: _core.Engine) -> None:
    fill(placements, reserve(placements), engine)
