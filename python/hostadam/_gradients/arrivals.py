"""The order in which gradients arrive, which is the reverse of that of the forward."""

import itertools

from torch import Tensor


class Arrivals:
    """A record of when each parameter's latest gradient arrived."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._latest: dict[int, int] = {}

    def note(self, param_id: int) -> None:
        self._latest[param_id] = next(self._clock)

    def rank(self, param: Tensor) -> int:
        """Returns a lower number for a parameter that a forward needs sooner."""
        return -self._latest.get(id(param), 0)
