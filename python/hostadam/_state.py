"""Per-parameter state: which tensors it holds, and what may stand in for them."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _moments, _shards, _tensors
from hostadam._options import number

State = dict[str, Any]

ARRAY_KEYS = (*_moments.KEYS, "max_exp_avg_sq", "remainder", "master")
_EXACT_DTYPES = dict(zip(_moments.INT8_KEYS, (torch.int8, torch.int8, torch.int16), strict=True))


class Array(NamedTuple):
    """A state tensor as the kernel needs it: on the host, laid out like `like`."""

    key: str
    like: Tensor
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return int(_shards.local(self.like).numel()) * self.dtype.itemsize

    def is_met_by(self, value: Tensor) -> bool:
        """Whether the kernel can update `value` where it is."""
        value = _shards.local_array(value)
        strides = _tensors.dense_strides(_shards.local(self.like))
        return value.is_cpu and value.dtype == self.dtype and _tensors.has_strides(value, strides)


def arrays(param: Tensor, state: Mapping[str, Any], amsgrad: bool, state_dtype: str) -> list[Array]:
    if state_dtype == "int8":
        likes = param, param, torch.empty(_moments.scales_shape(param), device="meta")
        found = list(map(Array, _EXACT_DTYPES, likes, _EXACT_DTYPES.values()))
    else:
        found = [Array(key, param, _moments.DTYPES[state_dtype]) for key in _moments.FLOAT_KEYS]
    if amsgrad:
        found.append(Array("max_exp_avg_sq", param, torch.float32))
    # FSDP1 saves a parameter's state only if all of it has one dtype.
    can_split = "remainder" in state or not _shards.is_fsdp1(param)
    if param.dtype == torch.bfloat16 and "master" not in state and can_split:
        found.append(Array("remainder", param, torch.int16))
    elif param.dtype != torch.float32:
        found.append(Array("master", param, torch.float32))
    return found


def _was_cast(key: str, value: Tensor) -> bool:
    return key == "remainder" and _shards.local_array(value).dtype != torch.int16


def check(state: Any, weight: Tensor) -> None:
    """Raises ValueError with the cause unless `state` is empty or can be converted for `weight`."""
    if not isinstance(state, dict):
        raise ValueError(f"its state is a {type(state).__name__}, not a dict")
    if not state:
        return
    moments = _moments.INT8_KEYS if _EXACT_DTYPES.keys() & state.keys() else _moments.FLOAT_KEYS
    if missing := [key for key in ("step", *moments) if key not in state]:
        raise ValueError(f"its state lacks {', '.join(missing)}; it has {list(state)}")
    if isinstance(state["step"], Tensor) and (problem := _tensors.unreadable(state["step"])):
        raise ValueError(f"its step {problem}")
    steps = number("its step", state["step"])
    if not (math.isfinite(steps) and steps.is_integer() and 0 <= steps < 2**61):
        raise ValueError(f"its step is {steps}, not a count")

    for key in filter(state.__contains__, ARRAY_KEYS):
        value = state[key]
        if not isinstance(value, Tensor):
            raise ValueError(f"its {key} is a {type(value).__name__}, not a tensor")
        if problem := _tensors.unreadable(_shards.local(value)):
            raise ValueError(f"its {key} {problem}")
        if key in _EXACT_DTYPES and value.dtype != _EXACT_DTYPES[key]:
            raise ValueError(f"its {key} has dtype {value.dtype}, not {_EXACT_DTYPES[key]}")
        if key == "moment_scales":
            if value.shape != (shape := _moments.scales_shape(weight)):
                raise ValueError(f"its {key} has shape {list(value.shape)}, not {list(shape)}")
            continue
        # Also after a cast, which makes the remainder worthless but the checkpoint no less valid.
        paired = key == "remainder" and value.shape == (*weight.shape, 2)
        if value.shape != weight.shape and not paired:
            raise ValueError(f"its {key} has shape {list(value.shape)}, not {list(weight.shape)}")
        if not _was_cast(key, value) and (problem := _shards.mismatch(value, weight)):
            raise ValueError(f"its {key} {problem}")
        if key not in ("remainder", *_EXACT_DTYPES) and not value.is_floating_point():
            raise ValueError(f"its {key} has dtype {value.dtype}, not a floating-point one")


def counter(steps: Any, as_int: bool, param: Tensor) -> Tensor | int:
    """DeepSpeed's checkpoints need an int, and FSDP's a tensor."""
    count = number("step", steps)
    if as_int and not _shards.is_sharded(param):
        return int(count)
    return torch.full((), count, dtype=torch.float32, device="cpu")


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
