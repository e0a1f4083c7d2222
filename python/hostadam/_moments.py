"""The formats of the two moments, and conversion between them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hostadam import _core, _shards, _tensors

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
FLOAT_KEYS = ("exp_avg", "exp_avg_sq")
# Not torch's keys, so that its optimizers cannot mistake the codes for values.
INT8_KEYS = ("exp_avg_int8", "exp_avg_sq_int8", "moment_scales")
KEYS = (*FLOAT_KEYS, *INT8_KEYS)
BYTES_PER_ELEMENT = {"float32": 8.0, "bfloat16": 4.0, "int8": 2 + 4 / _core.SCALE_ELEMENTS}

_ALIASES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16"}


def parse(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"state_dtype must be float32, bfloat16 or int8, but is {value!r}")
    return name


def of_group(group: Mapping[str, Any]) -> str:
    return parse(group["state_dtype"]) if "state_dtype" in group else "float32"


def refusal(param: Tensor, state_dtype: str) -> str | None:
    """Why the way in which `param` is sharded rules out this format."""
    if state_dtype == "int8" and _shards.is_sharded(param):
        return "int8 state cannot be resharded, so it is not for FSDP or DTensors"
    if state_dtype == "bfloat16" and _shards.is_fsdp1(param):
        return "FSDP1 saves state of one dtype only; bfloat16 state needs FSDP2"
    return None


def check_shardable(param: Tensor, state_dtype: str) -> None:
    if reason := refusal(param, state_dtype):
        raise ValueError(reason)


def scales_shape(weight: Tensor) -> tuple[int, int]:
    return -(-weight.numel() // _core.SCALE_ELEMENTS), 2


def _on_host(value: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
    return _tensors.restrided(value.detach().to("cpu", dtype), strides)


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="cpu")


def recoded(state: Mapping[str, Any], param: Tensor, state_dtype: str) -> dict[str, Any]:
    """A copy of a checked state whose moments have the keys that `state_dtype` uses.

    Int8 blocks follow the order in memory, so a change of layout is a conversion too.
    """
    state = dict(state)
    strides = _tensors.dense_strides(_shards.local(param))
    if INT8_KEYS[0] in state:
        if state_dtype == "int8" and _tensors.has_strides(state[INT8_KEYS[0]], strides):
            return state
        first, second, scales = (state.pop(key).cpu() for key in INT8_KEYS)
        wide = _empty(first, torch.float32), _empty(first, torch.float32)
        _core.convert_int8(wide, (first, second, scales.contiguous()), False)
        kept = torch.bfloat16 if state_dtype == "bfloat16" else torch.float32
        state.update(zip(FLOAT_KEYS, (moment.to(kept) for moment in wide), strict=True))

    if state_dtype == "int8" and FLOAT_KEYS[0] in state:
        floats = tuple(_on_host(state.pop(key), torch.float32, strides) for key in FLOAT_KEYS)
        scales = torch.empty(scales_shape(param), dtype=torch.int16, device="cpu")
        narrow = _empty(floats[0], torch.int8), _empty(floats[0], torch.int8), scales
        _core.convert_int8(floats, narrow, True)
        state.update(zip(INT8_KEYS, narrow, strict=True))
    return state
