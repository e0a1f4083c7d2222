"""Reads the state of bitsandbytes', torchao's and apex's Adam, without importing them.

Quantized moments are decoded only when their turn to be copied comes, since all of them together
may take four times the memory of the checkpoint.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core
from hostadam._state import entries, schema
from hostadam._state.schema import State
from hostadam._torch import layouts, shards

# Newer releases of bitsandbytes save their tensors one level down, under this key.
_NESTED = "__bnb_optimizer_quant_state__"
_BITSANDBYTES_KEYS = {
    *(_NESTED, "gnorm_vec", "unorm_vec"),
    *(f"{name}{number}" for name in ("state", "qmap", "absmax") for number in (1, 2)),
}
# Its blocks have had the first size since release 0.44, and had the second before.
_BLOCK_SIZES = (256, 2048)
_CODES = 256


class Translation(NamedTuple):
    """An entry with torch's keys, and where its step count and its moments are if it lacks them."""

    entry: State
    steps: int | None = None
    decode: Callable[[], State] | None = None


def is_bitsandbytes(entry: Any) -> bool:
    return isinstance(entry, dict) and (_NESTED in entry or "state1" in entry)


def _tensor(entry: Mapping[str, Any], key: str) -> Tensor:
    if not isinstance(value := entry.get(key), Tensor):
        raise ValueError(f"its state is bitsandbytes', and lacks the {key} of its blockwise Adam")
    if problem := layouts.unreadable(value):
        raise ValueError(f"its {key} {problem}")
    return value


def _in_memory_order(state: Tensor) -> Tensor:
    """bitsandbytes makes a weight contiguous, and its kernel ignores the strides of the state."""
    dense = layouts.restrided(state.cpu(), layouts.dense_strides(state))
    return dense.as_strided((dense.numel(),), (1,))


def _dequantized(codes: Tensor, table: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """Each code selects a value from the table, which is multiplied by the scale of its block."""
    values = table.cpu().float().index_select(0, _in_memory_order(codes).int())
    scales, whole = scales.cpu().float(), values.numel() // block_size
    values[: whole * block_size].view(whole, block_size).mul_(scales[:whole, None])
    values[whole * block_size :].mul_(scales[-1:])
    return values.view(codes.shape)


def _bitsandbytes_moment(entry: State, number: int, param: Tensor) -> Callable[[], Tensor]:
    state = _tensor(entry, f"state{number}")
    if state.shape != param.shape:
        shapes = f"{list(state.shape)}, not {list(param.shape)}"
        raise ValueError(f"its state{number} has shape {shapes}")
    if state.is_floating_point():
        return lambda: _in_memory_order(state).view(state.shape)
    table, scales = _tensor(entry, f"qmap{number}"), _tensor(entry, f"absmax{number}")
    sizes = [size for size in _BLOCK_SIZES if scales.shape == (-(-state.numel() // size),)]
    if state.dtype != torch.uint8 or table.shape != (_CODES,) or not sizes:
        raise ValueError(
            f"its state{number} ({state.dtype}), qmap{number} {list(table.shape)} and "
            f"absmax{number} {list(scales.shape)} are not bitsandbytes' 8-bit format"
        )
    return functools.partial(_dequantized, state, table, scales, sizes[0])


def _is_torchaos(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value).__module__.startswith("torchao.optim")


def _torchao_moment(entry: State, key: str, param: Tensor) -> Callable[[], Tensor]:
    value: Any = entry.get(key)
    if not _is_torchaos(value) or value.shape != param.shape:
        raise ValueError(f"its {key} is not torchao's state for the shape {list(param.shape)}")
    return functools.partial(value.dequantize, torch.float32)


def _try(key: str, moment: Callable[[], Tensor], param: Tensor) -> None:
    """Decodes a moment and drops it. Its turn comes only after the old state has gone."""
    try:
        shape = moment().shape
    except (RuntimeError, AssertionError, AttributeError, IndexError, TypeError) as error:
        raise ValueError(f"its {key} cannot be decoded: {error}") from None
    if shape != param.shape:
        raise ValueError(f"its {key} decodes to the shape {list(shape)}, not {list(param.shape)}")


def _with_decoder(
    rest: State, moments: dict[str, Callable[[], Tensor]], param: Tensor
) -> Translation:
    """`rest` has the step count, and whatever else the entry holds beside these moments."""
    if shards.is_dtensor(param):
        raise ValueError("its state is in another library's format, which cannot be sharded")
    placeholder = torch.zeros((), device="cpu").expand(param.shape)
    entries.check({**rest, **dict.fromkeys(moments, placeholder)}, param)
    for key, moment in moments.items():
        _try(key, moment, param)
    _core.trim_heap()

    def decode() -> State:
        # glibc would otherwise keep the pages of every weight's decoded moments.
        _core.trim_heap()
        return {key: moment() for key, moment in moments.items()}

    # A load makes room for a maximum only if the entry has one.
    maximum = {key: placeholder for key in moments if key not in schema.FLOAT_MOMENTS}
    return Translation({**rest, **maximum}, decode=decode)


def checked(entry: Any, group: Mapping[str, Any], param: Tensor) -> Translation:
    """Reads one parameter's saved state, whoever wrote it. Raises ValueError for a bad one."""
    if is_bitsandbytes(entry):
        nested = entry.get(_NESTED)
        flat = {**entry, **(nested if isinstance(nested, dict) else {})}
        numbered = enumerate(schema.FLOAT_MOMENTS, start=1)
        moments = {key: _bitsandbytes_moment(flat, number, param) for number, key in numbered}
        rest = {key: value for key, value in entry.items() if key not in _BITSANDBYTES_KEYS}
        return _with_decoder(rest, moments, param)
    if isinstance(entry, dict) and _is_torchaos(entry.get("exp_avg")):
        keys = (
            k for k in schema.TORCH_KEYS if k in schema.FLOAT_MOMENTS or _is_torchaos(entry.get(k))
        )
        moments = {key: _torchao_moment(entry, key, param) for key in keys}
        rest = {key: value for key, value in entry.items() if key not in moments}
        return _with_decoder(rest, moments, param)
    # apex counts the steps of a whole group.
    if isinstance(entry, dict) and "exp_avg" in entry and "step" in group.keys() - entry.keys():
        entries.check({**entry, "step": group["step"]}, param)
        return Translation(entry, steps=int(group["step"]))
    entries.check(entry, param)
    return Translation(entry)
