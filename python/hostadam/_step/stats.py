"""The times that `opt.stats()` and torch.profiler report."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from hostadam._torch import private

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ENGINE_PHASES = ("waiting", "copy_in", "update", "copy_out")

# Each element has the seconds of one native call, in the order of _ENGINE_PHASES.
NativeSeconds = list[tuple[float, ...]]


class StepTimes(NamedTuple):
    """The seconds of one step. They are added up only when someone asks."""

    total: float
    norm: float
    calls: NativeSeconds

    def report(self) -> dict[str, float]:
        parts = {"norm": self.norm}
        for i, phase in enumerate(_ENGINE_PHASES):
            parts[phase] = math.fsum(call[i] for call in self.calls)
        return {"total": self.total, **parts, "other": self.total - sum(parts.values())}


def profiled(name: str, function: _Function) -> _Function:
    """Returns `function` inside a span of torch.profiler, or unchanged while that is off."""
    if not private.is_profiling():
        return function
    return torch.profiler.record_function(f"hostadam::{name}")(function)
