"""Lets code that was written for torch's Adam read and edit int8 moments."""

from collections.abc import Callable
from typing import Any

from hostadam._state import schema
from hostadam._state.schema import State


class Int8Entry(dict[str, Any]):
    """A parameter's state that turns into fp32 when it is asked for `exp_avg` or `exp_avg_sq`.

    The next step converts it back, with any changes. Values that were only read keep their bits.
    """

    def __init__(self, state: State, decode: Callable[[State], State]) -> None:
        super().__init__(state)
        self._decode = decode

    def _can_decode(self, key: object) -> bool:
        return key in schema.FLOAT_MOMENTS and self.keys() >= set(schema.INT8_MOMENTS)

    def _provide(self, key: object) -> None:
        if self._can_decode(key):
            self.update({**self._decode(self), **self})
            for name in schema.INT8_MOMENTS:
                del self[name]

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
