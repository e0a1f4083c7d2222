"""The optimizers of this process, for the code that patches frameworks."""

import weakref
from collections.abc import Callable

from torch.optim import Optimizer

# Some framework functions work for an optimizer without being told which.
live: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_listeners: list[Callable[[], object]] = []


def on_each_optimizer(listener: Callable[[], object]) -> None:
    """Has `listener` called whenever an optimizer has been built or unpickled."""
    _listeners.append(listener)


def add(optimizer: Optimizer) -> None:
    live.add(optimizer)
    for listener in _listeners:
        listener()
