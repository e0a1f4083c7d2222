"""Plans how one parameter's state gets into the format that is wanted. Nothing here allocates
host memory."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hostadam._options import Precision
from hostadam._state import entries, schema
from hostadam._state.profile import Profile
from hostadam._state.schema import Array, State
from hostadam._torch import layouts, shards

Keep = Callable[[str, Tensor], Tensor | None]

_MOMENTS = schema.KEYS_BY_USE["moments"]
_CONVERTED = (*_MOMENTS, *schema.WEIGHT_PRECISION)


class Wanted(NamedTuple):
    """A checked state, and the format that it is to have."""

    param: Tensor
    source: State
    amsgrad: bool
    precision: Precision
    # State on the parameter's GPU has the default format, so that any budget can load it.
    on_gpu: bool = False
    # For a load, this is given each key and tensor that the kernel could use in place. It returns
    # the tensor to keep, or None to have it copied. A step keeps them all.
    keep: Keep | None = None
    # If the source has no moments, this gives them as floats when their turn comes.
    decode: Callable[[], State] | None = None


class Conversion:
    """The arrays that one state needs: its format's for a step, and its source's for a load."""

    def __init__(self, wanted: Wanted, profile: Profile) -> None:
        self.param, self._amsgrad = wanted.param, wanted.amsgrad
        self._is_load = wanted.keep is not None
        self.is_delegated = shards.is_delegated(self.param)
        self._precision = schema.precision_for(self.param, wanted.precision)
        if self.is_delegated or wanted.on_gpu:
            self._precision = Precision()
        self._on_gpu = wanted.on_gpu
        self.source = entries.in_force(wanted.source, self.param)
        self.decode = wanted.decode
        self.recodes = self.decode is not None or self._recodes()

        replaced = schema.KEYS if self._is_load or self.is_delegated else _CONVERTED
        self.result = {key: value for key, value in self.source.items() if key not in replaced}
        if "step" in self.source or not self._is_load:
            steps = self.source.get("step", 0)
            self.result["step"] = entries.counter(steps, profile.int_steps, self.param)
        # Each of these arrays gets new memory, and the values of its tensor if it has one.
        self.missing: list[tuple[Array, Tensor | None]] = []
        side = {"device": shards.local(self.param).device} if wanted.on_gpu else {}
        for array in self._arrays():
            self._keep_or_add(array._replace(**side), wanted.keep)

    def _recodes(self) -> bool:
        """Int8 blocks follow the order in memory, so a change of layout is a conversion too."""
        to_int8 = self._precision.state_dtype == "int8"
        has_floats = not self.source.keys().isdisjoint(schema.FLOAT_MOMENTS)
        if (codes := self.source.get(schema.INT8_MOMENTS[0])) is None:
            return to_int8 and has_floats
        strides = layouts.dense_strides(shards.local(self.param))
        return not to_int8 or has_floats or not layouts.has_strides(shards.local(codes), strides)

    def _arrays(self) -> list[Array]:
        if self.is_delegated:
            return schema.moment_arrays(self.param, "float32") if self.recodes else []
        if not self._is_load:
            return schema.arrays(self.param, self.source, self._amsgrad, self._precision)
        found = schema.arrays(self.param, self.source, True, self._precision)
        return [array for array in found if self._is_recoded(array) or self._key_for(array)]

    def _is_recoded(self, array: Array) -> bool:
        return self.recodes and array.key in _MOMENTS

    def _key_for(self, array: Array) -> str | None:
        """Returns the source's key for an array. A remainder can be made from any low bits."""
        is_remainder = array.key in schema.WEIGHT_PRECISION and not array.dtype.is_floating_point
        keys = (array.key, *(schema.WEIGHT_PRECISION if is_remainder else ()))
        return next(filter(self.source.__contains__, keys), None)

    def _keep_or_add(self, array: Array, keep: Keep | None) -> None:
        key = None if self._is_recoded(array) else self._key_for(array)
        value = None if key is None else entries.source_of(self.source, key)
        kept = None
        if value is not None and array.is_met_by(value):
            kept = value if keep is None else keep(array.key, value)
        if kept is None:
            self.missing.append((array, value))
        else:
            self.result[array.key] = shards.in_form_for(array.like, kept)

    @property
    def scratch_bytes(self) -> int:
        """An upper bound on the temporary arrays of a conversion to or from int8."""
        if not self.recodes:
            return 0
        floats, codes = (schema.moment_arrays(self.param, name) for name in ("float32", "int8"))
        from_int8, to_int8 = codes[0].key in self.source, self._precision.state_dtype == "int8"
        arrays, count = (
            (codes, 2 + to_int8) if from_int8 else (floats, 1 + (self.decode is not None))
        )
        is_direct = (
            self.decode is None
            and not self._on_gpu
            and not (from_int8 and to_int8)
            and all(array.is_met_by(self.source[array.key]) for array in arrays)
        )
        return 0 if is_direct else count * sum(array.nbytes for array in floats)

    def add_torchs_arrays(self) -> None:
        """Gives a delegated parameter the state that torch's Adam would, on its own device."""
        needed = () if self._is_load else schema.dtypes("float32", amsgrad=self._amsgrad)
        for key in schema.TORCH_KEYS:
            if (value := self.result.get(key, self.source.get(key))) is not None:
                self.result[key] = value.to(self.param.device, self.param.dtype, copy=self._is_load)
            elif key in needed:
                self.result[key] = torch.zeros_like(self.param)
