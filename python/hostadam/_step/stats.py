"""The times that `opt.stats()` and torch.profiler report."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from hostadam._torch import private

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ENGINE_PHASES = ("waiting", "copy_in", "update", "copy_out")

# It has the seconds of each of _ENGINE_PHASES, or nothing if step() did not wait for the engine.
NativeSeconds = tuple[float, ...]


class StepTimes(NamedTuple):
    """The seconds of one step."""

    total: float
    norm: float
    engine: NativeSeconds

    def report(self) -> dict[str, float]:
        phases = zip(_ENGINE_PHASES, self.engine or [0.0] * len(_ENGINE_PHASES), strict=True)
        parts = {"norm": self.norm, **dict(phases)}
        return {"total": self.total, **parts, "other": self.total - sum(parts.values())}


def profiled(name: str, function: _Function) -> _Function:
    """Returns `function` inside a span of torch.profiler, or unchanged while that is off."""
    if not private.is_profiling():
        return function
    return torch.profiler.record_function(f"hostadam::{name}")(function)
