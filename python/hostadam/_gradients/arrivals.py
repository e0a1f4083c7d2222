"""The order in which gradients arrive, which is the reverse of that of the forward."""

import itertools

from torch import Tensor


class Arrivals:
    """A record of when each parameter's latest gradient arrived."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._latest: dict[int, int] = {}
        self._now = self._step_began = 0
        self.micro_batches = 1

    def note(self, param_id: int) -> None:
        self._latest[param_id] = self._now = next(self._clock)

    def note_step(self, gradients: int) -> None:
        self.micro_batches = max(round((self._now - self._step_began) / max(gradients, 1)), 1)
        self._step_began = self._now

    def rank(self, param: Tensor) -> int:
        """Returns a lower number for a parameter that a forward needs sooner."""
        return -self._latest.get(id(param), 0)
