"""The optimizers of this process, for the code that patches frameworks."""

import weakref
from collections.abc import Callable
from typing import Any

from hostadam._config import Config

# Some framework functions work for an optimizer without being told which.
live: "weakref.WeakSet[Any]" = weakref.WeakSet()
_listeners: list[Callable[[Config, bool], object]] = []
# Each is given the optimizer.
after_building: list[Callable[[Any], object]] = []
after_each_step: list[Callable[[Any], object]] = []


def on_each_change(listener: Callable[[Config, bool], object]) -> None:
    """Has `listener` given an optimizer's options, and whether it is new or has changed them."""
    _listeners.append(listener)


def add(optimizer: Any) -> None:
    optimizer._runner.register()
    live.add(optimizer)
    note_change(optimizer, is_new=True)
    for listener in after_building:
        listener(optimizer)


def note_change(optimizer: Any, is_new: bool = False) -> None:
    """The listeners come first, since they find out what wraps the parameters."""
    for listener in _listeners:
        listener(optimizer._runner.config, is_new)
    optimizer._runner.residence.follow(optimizer.param_groups, optimizer.state)
