"""Learns how much GPU memory a call of a model needs, until the end of its backward."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from hostadam._placement.gpu_budget import FRAGMENTATION
from hostadam._torch.gpu_memory import Reading

# A backward recomputes a layer and holds its gradients too, where the forward held only a part.
_BACKWARD_OVER_FORWARD = 3
# An estimate for an input that is this much more demanding than any before it is measured.
_WORTH_MEASURING = 1.5


def _tensors(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping) and depth:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, depth - 1)


class Size(NamedTuple):
    """The elements of all of a call's inputs, and the shape of the largest."""

    elements: int = 0
    shape: tuple[int, ...] = ()

    @staticmethod
    def of(inputs: Any) -> "Size":
        shapes = [(t.numel(),) if t.is_nested else tuple(t.shape) for t in _tensors(inputs)]
        return Size(sum(map(math.prod, shapes)), max(shapes, key=math.prod, default=()))

    def times(self, known: "Size") -> float:
        """Bounds its need as a multiple of another's. Attention may grow with a length's square."""
        more = max(self.elements / max(known.elements, 1), 1)
        if len(self.shape) != len(known.shape):
            return more * more
        longer = (a / max(b, 1) for a, b in zip(self.shape, known.shape, strict=True))
        return more * max(1, 1, *longer)


class Need(NamedTuple):
    """The bytes beside the gradients that a call needs in all, and at once during its backward."""

    total: float
    in_backward: float
    is_worth_measuring: bool = False


class Measurement:
    """A call whose need is being measured. `kept` is always the bytes of gradients on the GPU."""

    def __init__(self, size: Size, start: Reading, kept: int) -> None:
        self.size, self.base = size, start.allocated - kept
        self._start = self._last = start
        self._last_kept = kept
        self._total = self._in_backward = 0.0
        # This is the least that has been allocated beside the gradients since the backward began.
        self._lowest: int | None = None

    def sample(self, now: Reading, kept: int, is_in_backward: bool) -> None:
        most = now.most_since(self._start)
        self._total = max(self._total, most - min(kept, self._last_kept) - self.base)
        if is_in_backward:
            others = now.allocated - kept
            if self._lowest is None:
                self._lowest, sudden = others, _BACKWARD_OVER_FORWARD * (most - now.allocated)
            else:
                sudden = most - self._last.allocated if now.peak > self._last.peak else 0
            self._lowest = min(self._lowest, others)
            gradual = FRAGMENTATION * (others - self._lowest)
            self._in_backward = max(self._in_backward, sudden, gradual)
        self._last, self._last_kept = now, kept

    @property
    def need(self) -> Need:
        return Need(FRAGMENTATION * self._total, self._in_backward)


class Demand:
    """The needs that have been measured, for each kind of call and size of input."""

    def __init__(self) -> None:
        self._needs: dict[Hashable, dict[Size, Need]] = {}

    def record(self, call: Hashable, measured: Measurement) -> None:
        self._needs.setdefault(call, {})[measured.size] = measured.need

    def estimate(self, call: Hashable, size: Size) -> Need | None:
        if not (known := self._needs.get(call)):
            return None
        factors = [(size.times(other), need) for other, need in known.items()]
        factor, need = min(factors, key=lambda pair: pair[0] * pair[1].total)
        is_new = min(factor for factor, _ in factors) > _WORTH_MEASURING
        return Need(factor * need.total, factor * need.in_backward, is_new)
