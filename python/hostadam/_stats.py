"""What `opt.stats()` reports."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from hostadam import _core, _moments, _shards

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ENGINE_PHASES = ("waiting", "copy_in", "update", "copy_out")
_USES = {
    "moments": _moments.KEYS,
    "amsgrad": ("max_exp_avg_sq",),
    "weight_precision": ("remainder", "master"),
}


class StepTimes:
    """The seconds of one step. They are added up only when someone asks."""

    total = 0.0
    norm = 0.0

    def __init__(self) -> None:
        # The seconds of each native call, in the order of _ENGINE_PHASES.
        self.calls: list[tuple[float, ...]] = []

    def report(self) -> dict[str, float]:
        parts = {"norm": self.norm}
        for i, phase in enumerate(_ENGINE_PHASES):
            parts[phase] = math.fsum(call[i] for call in self.calls)
        return {"total": self.total, **parts, "other": self.total - sum(parts.values())}


def is_profiling() -> bool:
    # torch keeps this flag for checks that must not pay for a call into its library.
    return torch.autograd.profiler._is_profiler_enabled


def profiled(name: str, function: _Function) -> _Function:
    """`function` inside a span of torch.profiler, or just itself while that is off."""
    if not is_profiling():
        return function
    return torch.profiler.record_function(f"hostadam::{name}")(function)


def of_overlap(background: _core.Background, engine: _core.Engine) -> dict[str, float]:
    return {
        "background_seconds": engine.background_seconds.update,
        "seconds_waited_for_weights": background.seconds_for_weights,
        "seconds_waited_for_gradients": background.seconds_for_gradients,
        "peak_bytes_in_flight": background.peak_bytes_in_flight,
    }


def host_bytes(state: Mapping[Any, Any], staging_bytes: int, parked_bytes: int) -> dict[str, int]:
    entries = [entry for entry in state.values() if isinstance(entry, dict)]
    by_use = {
        use: sum(
            _shards.local(entry[key]).nbytes for entry in entries for key in keys if key in entry
        )
        for use, keys in _USES.items()
    }
    by_use.update(gradients=parked_bytes, staging=staging_bytes)
    return {**by_use, "total": sum(by_use.values())}
