"""The optimizers of this process, for the code that patches frameworks."""

import weakref
from collections.abc import Callable
from typing import Any

# Some framework functions work for an optimizer without being told which.
live: "weakref.WeakSet[Any]" = weakref.WeakSet()
_listeners: list[Callable[[], object]] = []


def on_each_optimizer(listener: Callable[[], object]) -> None:
    """Has `listener` called whenever an optimizer has been built or unpickled."""
    _listeners.append(listener)


def add(optimizer: Any) -> None:
    optimizer._runner.bind(optimizer)
    live.add(optimizer)
    for listener in _listeners:
        listener()
