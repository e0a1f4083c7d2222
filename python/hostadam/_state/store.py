"""The only code that allocates, converts and counts the state's arrays, on either side.

Each operation first plans its arrays, then has the memory checked and reserved, and only then
writes. An error before that point changes nothing.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core, _options
from hostadam._host import memory
from hostadam._options import Precision
from hostadam._placement import cost
from hostadam._state import low_bits, pool, schema, snapshots
from hostadam._state.conversion import Conversion, Wanted
from hostadam._state.int8_entry import Decoder, Int8Entry
from hostadam._state.profile import Profile
from hostadam._state.schema import Array, State
from hostadam._torch import layouts, shards

_MMAP_ADVICE = (
    "load_state_dict() copies the dictionary; if you read it from a file, use "
    "torch.load(..., mmap=True), which takes no memory of its own."
)


def arrays_of(entry: Any) -> dict[str, Tensor]:
    """Returns this rank's parts of the arrays of one parameter's state."""
    items = entry.items() if isinstance(entry, dict) else ()
    parts = {key: shards.local(value) for key, value in items if key in schema.KEYS}
    return {key: part for key, part in parts.items() if isinstance(part, Tensor)}


def host_arrays(entry: Any) -> dict[str, Tensor]:
    return {key: part for key, part in arrays_of(entry).items() if part.is_cpu}


def host_bytes(state: Mapping[Any, Any]) -> dict[str, int]:
    """Counts the state's bytes on the host by their use."""
    found = list(map(host_arrays, state.values()))
    return {
        use: sum(arrays[key].nbytes for arrays in found for key in keys if key in arrays)
        for use, keys in schema.KEYS_BY_USE.items()
    }


def _is_on_the_host(array: Array) -> bool:
    return array.device.type == "cpu"


def _bytes_freed_by_dropping(state: Mapping[Any, Any]) -> int:
    still_used = {None, *pool.exported_blocks()}
    parts = (part for entry in state.values() for part in host_arrays(entry).values())
    return sum(part.nbytes for part in parts if pool.block_of(part) not in still_used)


def _unpooled_bytes(entry: State) -> int:
    return sum(part.nbytes for part in host_arrays(entry).values() if pool.block_of(part) is None)


def in_other_formats(
    params: Sequence[Tensor], profile: Profile, has_low_bits: Callable[[Tensor], bool]
) -> list[tuple[dict[str, Any], int]]:
    """Returns the formats that are allowed, the most exact first, each with the bytes that it takes
    for the moments of these parameters, and for the low bits of some of them."""

    def nbytes(param: Tensor, precision: Precision) -> float:
        dtype = param.dtype if has_low_bits(param) else torch.float32
        each = cost.state_bytes(dtype, schema.precision_for(param, precision))
        return each * int(shards.local(param).numel())

    formats = [*map(Precision, _options.STATE_DTYPES)]
    if profile.allows("weight_bits") and any(p.dtype == torch.bfloat16 for p in params):
        formats += [Precision("int8", bits) for bits in _options.WEIGHT_BITS[1:]]
    return [
        (
            {key: value for key, value in one._asdict().items() if value != 32},
            int(sum(nbytes(param, one) for param in params)),
        )
        for one in formats
        if profile.allows(one.state_dtype) and not any(schema.refusal(p, one) for p in params)
    ]


def _alternatives(arrays: list[Array], profile: Profile) -> list[tuple[dict[str, Any], int]]:
    """Returns what the same arrays would take in the other formats."""
    first_moments = schema.FLOAT_MOMENTS[0], schema.INT8_MOMENTS[0]
    params = [array.like for array in arrays if array.key in first_moments]
    with_low_bits = {id(array.like) for array in arrays if array.key in schema.WEIGHT_PRECISION}
    rest = sum(array.nbytes for array in arrays if array.key in schema.KEYS_BY_USE["amsgrad"])
    found = in_other_formats(params, profile, lambda param: id(param) in with_low_bits)
    return [(options, rest + nbytes) for options, nbytes in found] if params else []


def _copy(source: Tensor, target: Tensor) -> None:
    if target.is_floating_point() or source.dtype == target.dtype:
        target.copy_(source)
    else:
        low_bits.convert(source, target)


class Reservation(NamedTuple):
    """The conversions whose memory has been checked and reserved, but not yet touched."""

    conversions: list[Conversion]
    blocks: list[_core.Block]


class Store:
    """The allocator and converter of state. It never keeps the state, which users may replace."""

    def __init__(self, engine: _core.Engine, numa_node: int) -> None:
        self._engine = engine
        self.numa_node = numa_node
        self._decoder: weakref.ref[Decoder] | None = None

    def allocate(
        self, arrays: Sequence[Array], zeroed: bool = True, checked: bool = True
    ) -> list[Tensor]:
        """Returns zero-filled tensors for this rank's parts, or raises MemoryError.

        Without `zeroed` the caller touches their pages first, which is faster for a copy. Without
        `checked` it also checks that the host has room for them.
        """
        sizes = [array.nbytes for array in arrays]
        if checked:
            memory.check(sum(sizes), [], alone=True)
        blocks = _core.allocate_blocks(sizes, self.numa_node)
        if zeroed:
            self._engine.first_touch(blocks)
        with torch.inference_mode(False):
            return list(map(pool.tensor_over, blocks, arrays))

    def prepare(self, wanted: Sequence[Wanted], profile: Profile) -> list[State]:
        """Returns the states that a step needs, and leaves their sources as they are."""
        conversions = [Conversion(one, profile) for one in wanted]
        return list(self.fill(self._reserve(conversions, profile)))

    def reserve_load(
        self, wanted: Sequence[Wanted], profile: Profile, old: Mapping[Any, Any], releases: bool
    ) -> Reservation:
        """The caller drops the `old` state before it calls `fill`.

        With `releases`, it also drops each source as soon as that has been copied.
        """
        conversions = [Conversion(one, profile) for one in wanted]
        freed = _bytes_freed_by_dropping(old)
        if releases:
            sizes = [_unpooled_bytes(conversion.source) for conversion in conversions]
            freed += sum(sizes) - max(sizes, default=0)
        return self._reserve(conversions, profile, freed, "" if releases else _MMAP_ADVICE)

    def _reserve(
        self, conversions: list[Conversion], profile: Profile, freed: int = 0, advice: str = ""
    ) -> Reservation:
        arrays = [array for conversion in conversions for array, _ in conversion.missing]
        arrays = list(filter(_is_on_the_host, arrays))
        sizes = [array.nbytes for array in arrays]
        scratch = max((conversion.scratch_bytes for conversion in conversions), default=0)
        # If this rank frees memory, the others may be about to, so nothing is assumed of them.
        memory.check(sum(sizes) + scratch, _alternatives(arrays, profile), freed, freed > 0, advice)
        return Reservation(conversions, _core.allocate_blocks(sizes, self.numa_node))

    def fill(self, reservation: Reservation) -> Iterator[State]:
        """Yields each new state in turn, and keeps no reference to its source."""
        conversions, blocks = reservation
        missing = (pair for conversion in conversions for pair in conversion.missing)
        is_zeros = [value is None for array, value in missing if _is_on_the_host(array)]
        # A copy touches its own pages, and finds them in the cache just after they are zeroed.
        if any(is_zeros):
            self._engine.first_touch(list(itertools.compress(blocks, is_zeros)))
        unused = iter(blocks)
        conversions.reverse()
        while conversions:
            yield self._convert(conversions.pop(), unused)

    def _convert(self, conversion: Conversion, blocks: Iterator[_core.Block]) -> State:
        param, state = conversion.param, conversion.result
        # State that was made under inference mode could never be edited outside it.
        with torch.inference_mode(False), torch.no_grad():
            for array, value in conversion.missing:
                if _is_on_the_host(array):
                    tensor = pool.tensor_over(next(blocks), array)
                else:
                    tensor = torch.zeros_like(shards.local(array.like), dtype=array.dtype)
                if value is not None:
                    _copy(shards.local_array(value), tensor)
                state[array.key] = shards.sharded_like(array.like, tensor)
            decoded = {} if conversion.decode is None else conversion.decode()
            if conversion.recodes:
                self._recode(param, {**conversion.source, **decoded}, state)
            if conversion.is_delegated:
                conversion.add_torchs_arrays()
            for key in decoded.keys() - set(schema.FLOAT_MOMENTS):
                state[key].copy_(decoded[key])
        if shards.local(param).is_cuda:
            self._watch(state)
        return self._int8_entry(state) if schema.INT8_MOMENTS[0] in state else state

    def _watch(self, state: State) -> None:
        """What the program has assigned stays the tensor that it was."""
        for key, value in state.items():
            is_count = key == "step" and isinstance(value, Tensor)
            if is_count or (key in schema.KEYS and pool.block_of(value) is not None):
                snapshots.watch(value, functools.partial(self.allocate, zeroed=False))

    def _int8_entry(self, state: State) -> Int8Entry:
        # The entries own their decoder, since a cycle would delay the end of the store's threads.
        if self._decoder is None or (decoder := self._decoder()) is None:
            decoder = Decoder(self._decoded_for_the_user)
            self._decoder = weakref.ref(decoder)
        return Int8Entry(state, decoder)

    def _on_the_host(self, arrays: list[Array], source: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the source's tensors, or copies of those that the kernel cannot read."""
        found = {array.key: shards.local_array(source[array.key]).detach() for array in arrays}
        unmet = [array for array in arrays if not array.is_met_by(found[array.key])]
        for array, tensor in zip(unmet, self.allocate(unmet, zeroed=False), strict=True):
            found[array.key] = tensor.copy_(found[array.key])
        return found

    def _decoded(self, state: Mapping[str, Any], into: State | None = None) -> State:
        """Returns float moments with the values of int8 ones, in `into` if its layout allows."""
        codes = state[schema.INT8_MOMENTS[0]]
        source = self._on_the_host(schema.moment_arrays(codes, "int8"), state)
        model = source[schema.INT8_MOMENTS[0]]
        first: Any = into and into[schema.FLOAT_MOMENTS[0]]
        if into is None or not (first.is_cpu and layouts.has_strides(first, model.stride())):
            arrays = schema.moment_arrays(model, "float32")
            into = dict(zip(schema.FLOAT_MOMENTS, self.allocate(arrays, zeroed=False), strict=True))
        schema.convert_moments(source, into)
        return into

    def _decoded_for_the_user(self, state: State) -> State:
        codes = state[schema.INT8_MOMENTS[0]]
        floats = {k: shards.sharded_like(codes, part) for k, part in self._decoded(state).items()}
        if isinstance(codes, snapshots.StateTensor):
            self._watch(floats)
        return floats

    def _recode(self, param: Tensor, source: State, state: State) -> None:
        """Writes the moments of `source` to the arrays that `state` already has for them."""
        floats = {key: source[key] for key in schema.FLOAT_MOMENTS if key in source}
        targets = {key: shards.local(state[key]) for key in schema.FLOAT_MOMENTS if key in state}
        if schema.INT8_MOMENTS[0] in source:
            floats = {**self._decoded(source, targets or None), **floats}
        for key, target in targets.items():
            target.copy_(shards.local(floats[key]))
        if not targets:
            wide = self._on_the_host(schema.moment_arrays(param, "float32"), floats)
            codes = {key: shards.local_array(state[key]) for key in schema.INT8_MOMENTS}
            schema.convert_moments(wide, codes)
