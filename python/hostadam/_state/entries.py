"""Checks one parameter's entry of `optimizer.state`, whoever has written it.

Code that was written for torch's Adam knows only torch's keys, so those decide. Moments that it
assigns replace the int8 ones, and the low bits of a weight that it has resized start afresh.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hostadam import _options
from hostadam._state import schema
from hostadam._torch import layouts, shards

_MOST_FLOAT32_STEPS = 2**24


def _was_cast(key: str, value: Tensor) -> bool:
    return key in schema.INTEGER_DTYPES and (
        shards.local_array(value).dtype != schema.INTEGER_DTYPES[key]
    )


def _has_shape_of(weight: Tensor, key: str, value: Tensor) -> bool:
    shape = schema.like(key, weight).shape
    is_paired = schema.INTEGER_DTYPES.get(key) == torch.int16 and value.shape == (*shape, 2)
    return value.shape == shape or is_paired


def in_force(state: Mapping[str, Any], weight: Tensor) -> schema.State:
    """Returns a copy of `state` without the arrays that an edit has outdated."""
    state = schema.with_scales_shaped_for(weight, state)
    if all(key in state for key in schema.FLOAT_MOMENTS):
        for key in schema.INT8_MOMENTS:
            state.pop(key, None)
    for key in schema.WEIGHT_PRECISION:
        if isinstance(value := state.get(key), Tensor) and not _has_shape_of(weight, key, value):
            del state[key]
    return state


def has_moments(state: Mapping[str, Any]) -> bool:
    """False for the state of a parameter that starts afresh."""
    return not state.keys() <= set(schema.WEIGHT_PRECISION)


def _check_array(key: str, value: Any, weight: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"its {key} is a {type(value).__name__}, not a tensor")
    # torch makes the state of a subclass with zeros_like(), which may give the same subclass.
    is_torchs = shards.is_delegated(weight) and key in schema.TORCH_KEYS
    part = shards.local(value)
    if not (is_torchs and layouts.is_opaque(part)) and (problem := layouts.unreadable(part)):
        raise ValueError(f"its {key} {problem}")
    if key in schema.INT8_MOMENTS and _was_cast(key, value):
        raise ValueError(f"its {key} has dtype {value.dtype}, not {schema.INTEGER_DTYPES[key]}")
    like = schema.like(key, weight)
    if not _has_shape_of(weight, key, value):
        raise ValueError(f"its {key} has shape {list(value.shape)}, not {list(like.shape)}")
    # A cast makes a remainder worthless, but leaves the rest of the state valid.
    if not _was_cast(key, value) and (problem := shards.mismatch(value, like)):
        raise ValueError(f"its {key} {problem}")
    is_float = value.is_floating_point() or (weight.is_complex() and value.is_complex())
    if key not in schema.INTEGER_DTYPES and not is_float:
        raise ValueError(f"its {key} has dtype {value.dtype}, not a floating-point one")


def check(state: Any, weight: Tensor) -> None:
    """Raises ValueError with the cause unless `state` can be converted for `weight`."""
    if not isinstance(state, dict):
        raise ValueError(f"its state is a {type(state).__name__}, not a dict")
    state = in_force(state, weight)
    if has_moments(state):
        is_int8 = not state.keys().isdisjoint(schema.INT8_MOMENTS)
        moments = schema.INT8_MOMENTS if is_int8 else schema.FLOAT_MOMENTS
        if missing := [key for key in ("step", *moments) if key not in state]:
            raise ValueError(f"its state lacks {', '.join(missing)}; it has {list(state)}")
        if isinstance(state["step"], Tensor) and (problem := layouts.unreadable(state["step"])):
            raise ValueError(f"its step {problem}")
        steps = _options.number("its step", state["step"])
        if not (math.isfinite(steps) and steps.is_integer() and 0 <= steps < 2**61):
            raise ValueError(f"its step is {steps}, not a count")
    for key in filter(state.__contains__, schema.KEYS):
        _check_array(key, state[key], weight)


def counter(steps: Any, as_int: bool, param: Tensor) -> Tensor | int:
    """Returns a new `step` entry. DeepSpeed's checkpoints need an int, and FSDP's a tensor."""
    count = _options.number("step", steps)
    if as_int and not shards.is_sharded(param):
        return int(count)
    dtype = torch.float32 if count < _MOST_FLOAT32_STEPS else torch.float64
    return torch.full((), count, dtype=dtype, device="cpu")


def source_of(state: Mapping[str, Any], key: str) -> Tensor | None:
    """Returns the values that an array starts from, or None for zeros."""
    value: Tensor | None = state.get(key)
    if value is not None and _was_cast(key, value):
        warnings.warn(
            f"hostadam: the low bits of bf16 weights came back cast to {value.dtype} and were "
            "dropped; training continues from the bf16 values",
            stacklevel=1,
        )
        return None
    return value
