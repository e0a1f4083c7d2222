"""Lets code that was written for torch's Adam read and edit int8 moments."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hostadam._state import schema
from hostadam._state.schema import State
from hostadam._torch import holders, shards

# A loop still holds the moments of its last few turns. Older ones are being kept on purpose.
_MOST_WATCHED = 8


class Decoder:
    """The source of one optimizer's fp32 moments, which takes back those that were only read."""

    def __init__(self, decode: Callable[[State], State]) -> None:
        self.decode = decode
        self._widened: list[weakref.ref[Int8Entry]] = []

    def make_room_for(self, entry: "Int8Entry") -> None:
        others = [other for ref in self._widened if (other := ref()) is not None]
        waiting = [other for other in others if other is not entry and not other.settle()]
        for other in waiting[:-_MOST_WATCHED]:
            other.stay_wide()
        self._widened = [weakref.ref(one) for one in (*waiting[-_MOST_WATCHED:], entry)]


def _is_held(entry: State, key: str) -> bool:
    """Whether the program could still edit this moment, other than by asking the entry again."""
    # The entry has one reference, and the argument is another.
    if sys.getrefcount(entry[key]) > 2:
        return True
    if shards.is_dtensor(entry[key]) and sys.getrefcount(shards.local(entry[key])) > 2:
        return True
    return holders.others_with_the_storage(shards.local(entry[key])) > 0


def _has_the_bits_of(value: Tensor, decoded: Tensor) -> bool:
    value, decoded = shards.local(value), shards.local(decoded)
    is_alike = value.is_cpu and value.dtype == decoded.dtype
    return is_alike and torch.equal(value.view(torch.int32), decoded.view(torch.int32))


class Int8Entry(dict[str, Any]):
    """A parameter's state that turns into fp32 when it is asked for `exp_avg` or `exp_avg_sq`.

    The next step converts it back, with any changes. Values that were only read keep their bits,
    and go back as soon as they have been dropped and another parameter's are asked for.
    """

    def __init__(self, state: State, decoder: Decoder) -> None:
        super().__init__(state)
        self._decoder = decoder
        self._set_aside: State = {}

    def _can_decode(self, key: object) -> bool:
        return key in schema.FLOAT_MOMENTS and self.keys() >= set(schema.INT8_MOMENTS)

    def _provide(self, key: object) -> None:
        if self._can_decode(key):
            self._decoder.make_room_for(self)
            self.update({**self._decoder.decode(self), **self})
            self._set_aside = {name: dict.pop(self, name) for name in schema.INT8_MOMENTS}

    def settle(self) -> bool:
        """Goes back to int8 unless a moment was edited. Returns False while one still could be."""
        keys = schema.FLOAT_MOMENTS
        if self._set_aside and all(isinstance(dict.get(self, key), Tensor) for key in keys):
            if any(_is_held(self, key) for key in keys):
                return False
            decoded = self._decoder.decode(self._set_aside)
            if all(_has_the_bits_of(self[key], decoded[key]) for key in keys):
                self.update(self._set_aside)
                for key in keys:
                    super().__delitem__(key)
        self.stay_wide()
        return True

    def stay_wide(self) -> None:
        self._set_aside = {}

    def clear(self) -> None:
        super().clear()
        self._set_aside = {}

    def __missing__(self, key: str) -> Any:
        if not self._can_decode(key):
            raise KeyError(key)
        self._provide(key)
        return self[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._can_decode(key)

    def __delitem__(self, key: str) -> None:
        self._provide(key)
        super().__delitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._provide(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._provide(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._provide(key)
        return super().setdefault(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
