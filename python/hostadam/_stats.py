"""What `opt.stats()` reports."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from hostadam import _core, _moments, _shards

_ENGINE_PHASES = ("waiting", "copy_in", "update", "copy_out")
_USES = {
    "moments": _moments.KEYS,
    "amsgrad": ("max_exp_avg_sq",),
    "weight_precision": ("remainder", "master"),
}


class StepTimes:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("total", "norm", *_ENGINE_PHASES), 0.0)

    def add(self, engine_seconds: _core.StepSeconds) -> None:
        for phase in _ENGINE_PHASES:
            self.seconds[phase] += getattr(engine_seconds, phase)

    def report(self) -> dict[str, float]:
        accounted = sum(self.seconds.values()) - self.seconds["total"]
        return {**self.seconds, "other": self.seconds["total"] - accounted}


is_profiling = torch.autograd._profiler_enabled  # type: ignore[attr-defined]
_NOTHING = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A span in torch.profiler, which costs nothing while that is off."""
    return torch.profiler.record_function(f"hostadam::{name}") if is_profiling() else _NOTHING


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
