"""The arrays that a parameter's state consists of, as include/hostadam/state.h defines them."""

import functools
import sys
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core, _options
from hostadam._options import Precision
from hostadam._torch import layouts, shards

State = dict[str, Any]
States = MutableMapping[Tensor, Any]

# A saved group has these keys beside its settings.
FORMAT_KEY = "hostadam_format"
PLACEMENT_KEY = "hostadam_gpu_state"
_NEWEST_FORMAT = 2

_exempt: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
# The binding finds interned keys sooner.
_FIELDS = {sys.intern(field.key): field for field in _core.STATE_FIELDS}


class Array(NamedTuple):
    """One state tensor as its update needs it, which is laid out like `like`."""

    key: str
    like: Tensor
    dtype: torch.dtype
    device: torch.device = torch.device("cpu")

    @property
    def nbytes(self) -> int:
        return int(shards.local(self.like).numel()) * self.dtype.itemsize

    def is_met_by(self, value: Tensor) -> bool:
        """Whether the update can write `value` where it is."""
        value = shards.local_array(value)
        strides = layouts.dense_strides(shards.local(self.like))
        is_same_kind = (value.device, value.dtype) == (self.device, self.dtype)
        return is_same_kind and layouts.has_strides(value, strides)


def dtype_name(dtype: torch.dtype) -> str:
    """Returns the `state_dtype` of moments that have this dtype."""
    return _options.state_dtype("state_dtype", dtype)


def native_dtype(state_dtype: str) -> _core.StateDType:
    found: _core.StateDType = _core.StateDType.__members__[state_dtype]
    return found


@functools.cache
def dtypes(
    state_dtype: str,
    weight_dtype: torch.dtype = torch.float32,
    amsgrad: bool = False,
    prefers_master: bool = False,
    weight_bits: int = 32,
) -> Mapping[str, torch.dtype]:
    """Returns the key and dtype of each array of a format. The defaults give just the moments."""
    weight = _core.DType.__members__[str(weight_dtype).removeprefix("torch.")]
    names = {
        key: field.element_in(weight, (state_dtype, weight_bits), amsgrad, prefers_master).name
        for key, field in _FIELDS.items()
    }
    return {key: getattr(torch, name) for key, name in names.items() if name != "none"}


KEYS = tuple(_FIELDS)
KEYS_BY_USE = {
    use: tuple(key for key, field in _FIELDS.items() if field.use.name == use)
    for use in _core.Use.__members__
}
FLOAT_MOMENTS = tuple(dtypes("float32"))
INT8_MOMENTS = tuple(dtypes("int8"))
(SCALES,) = (key for key, field in _FIELDS.items() if field.values_per_block)
WEIGHT_PRECISION = KEYS_BY_USE["weight_precision"]
# These are the arrays that torch's Adam has too.
TORCH_KEYS = tuple(dtypes("float32", amsgrad=True))
# A cast destroys the arrays of integers, all of which these formats have.
INTEGER_DTYPES = {
    **dtypes("int8", torch.bfloat16),
    **dtypes("int8", torch.bfloat16, weight_bits=24),
}


def _shards_whole_blocks(param: Tensor) -> bool:
    """The scales of such a DTensor have its rows, so that they are resharded along with it."""
    return shards.is_dtensor(param) and shards.has_rows_in_multiples_of(param, _core.SCALE_ELEMENTS)


def like(key: str, param: Tensor) -> Tensor:
    """Returns a tensor with the shape and layout that this array has beside `param`."""
    if not (width := _FIELDS[key].values_per_block):
        return param
    if _shards_whole_blocks(param):
        return shards.with_shorter_rows(param, _core.SCALE_ELEMENTS // width)
    return torch.empty(-(-param.numel() // _core.SCALE_ELEMENTS), width, device="meta")


def with_scales_shaped_for(param: Tensor, state: Mapping[str, Any]) -> State:
    """Returns a copy of `state`. Scales have one order with or without shards, but two shapes."""
    state = dict(state)
    if isinstance(scales := state.get(SCALES), Tensor) and not layouts.unreadable(scales):
        values, shape = shards.local_array(scales), like(SCALES, param).shape
        if values.shape != shape and values.numel() == shape.numel():
            state[SCALES] = values.reshape(shape)
    return state


def arrays(
    param: Tensor, state: Mapping[str, Any], amsgrad: bool, precision: Precision
) -> list[Array]:
    """Returns the arrays that a step needs. A master or a remainder of 32 bits stays in use."""
    # FSDP1 saves a parameter's state only if all of it has one dtype.
    prefers_master = _core.MASTER_KEY in state or (
        shards.is_fsdp1(param) and not any(key in state for key in WEIGHT_PRECISION)
    )
    state_dtype, weight_bits = precision
    found = dtypes(state_dtype, param.dtype, amsgrad, prefers_master, weight_bits)
    return [Array(key, like(key, param), dtype) for key, dtype in found.items()]


def has_maximum(state: Mapping[str, Any], amsgrad: bool) -> bool:
    """A maximum that amsgrad has left behind is kept, as in torch."""
    return amsgrad or not state.keys().isdisjoint(KEYS_BY_USE["amsgrad"])


def moment_arrays(param: Tensor, state_dtype: str) -> list[Array]:
    return [Array(key, like(key, param), dtype) for key, dtype in dtypes(state_dtype).items()]


def convert_moments(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    """Writes the moments of one format to the arrays of another, which have the same layout."""
    first, other = (next(iter(moments.values())) for moments in (source, target))
    formats = [native_dtype(dtype_name(t.dtype)) for t in (first, other)]
    _core.convert_moments(first, source, formats[0], target, formats[1])


def bytes_per_element(
    state_dtype: str, weight_dtype: torch.dtype = torch.float32, weight_bits: int = 32
) -> float:
    """Counts the state of one element of a weight. An fp32 weight has just its moments."""
    return sum(
        dtype.itemsize * (_FIELDS[key].values_per_block / _core.SCALE_ELEMENTS or 1)
        for key, dtype in dtypes(state_dtype, weight_dtype, weight_bits=weight_bits).items()
    )


def precision_for_size(elements: int, precision: Precision) -> Precision:
    """A small weight, counted on all ranks together, has float32 moments in place of int8 ones."""
    is_small = precision.state_dtype == "int8" and elements < _core.FEWEST_INT8_ELEMENTS
    return precision._replace(state_dtype="float32") if is_small else precision


def exempt_from_int8(optimizer: object, param_ids: set[int]) -> None:
    """Names the parameters that an optimizer, which keeps them alive, wants float32 moments for."""
    _exempt[optimizer] = param_ids


def is_exempt_from_int8(param: Tensor) -> bool:
    return any(id(param) in ids for ids in _exempt.values()) if _exempt else False


def precision_for(param: Tensor, precision: Precision) -> Precision:
    """A DTensor whose shards would cut int8 blocks gets the next more exact format."""
    if precision.state_dtype != "int8":
        return precision
    if is_exempt_from_int8(param):
        return precision._replace(state_dtype="float32")
    precision = precision_for_size(param.numel(), precision)
    is_sharded_int8 = precision.state_dtype == "int8" and shards.is_dtensor(param)
    if is_sharded_int8 and not _shards_whole_blocks(param):
        return precision._replace(state_dtype="bfloat16")
    return precision


def precision_of(state: Mapping[str, Any], chosen: Precision) -> Precision:
    """Returns the format that `state` has, which on a GPU is not the one that its group chose."""
    moments = state.get(INT8_MOMENTS[0], state.get(FLOAT_MOMENTS[0]))
    low_bits = next((state[key] for key in WEIGHT_PRECISION if key in state), None)
    return Precision(
        chosen.state_dtype if moments is None else dtype_name(moments.dtype),
        chosen.weight_bits if low_bits is None else 24 if low_bits.dtype == torch.int8 else 32,
    )


def checkpoint_format(group: Mapping[str, Any]) -> int:
    """Returns the first format whose readers understand the state of this group."""
    state_dtype, weight_bits = Precision.of(group)
    shards_int8 = state_dtype == "int8" and any(map(shards.is_dtensor, group["params"]))
    return 2 if weight_bits == 24 or shards_int8 else 1


def check_format(version: Any) -> None:
    if not isinstance(version, int) or not 1 <= version <= _NEWEST_FORMAT:
        raise ValueError(
            f"the checkpoint has format {version!r}, but this hostadam reads formats up to "
            f"{_NEWEST_FORMAT}; upgrade hostadam"
        )


def refusal(param: Tensor, precision: Precision) -> str | None:
    """Says why the dtype of `param`, or the way in which it is sharded, rules out this format."""
    state_dtype, weight_bits = precision
    if state_dtype != "float32" and shards.is_fsdp1(param):
        return f"FSDP1 saves state of one dtype only; {state_dtype} state needs FSDP2"
    if weight_bits == 24 and param.dtype == torch.bfloat16 and shards.is_fsdp1(param):
        return "FSDP1 saves state of one dtype only; weight_bits=24 needs FSDP2"
    is_trained = param.requires_grad or param.grad is not None
    if weight_bits != 32 and param.dtype == torch.float16 and is_trained:
        return (
            f"weight_bits={weight_bits} is for bfloat16 weights; a float16 weight needs its whole "
            "fp32 master, so use weight_bits=32 or load the model in bfloat16"
        )
    return None


def check_suits(param: Tensor, precision: Precision) -> None:
    if reason := refusal(param, precision):
        raise ValueError(reason)
