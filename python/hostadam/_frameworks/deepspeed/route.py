"""Chooses how a ZeRO optimizer runs on hostadam, from its config and its release."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from hostadam._frameworks.deepspeed import footprint, releases
from hostadam._frameworks.deepspeed.one_pass import OnePassStage1And2, OnePassStage3
from hostadam._frameworks.deepspeed.overlap import Overlap, OverlapStage3
from hostadam._frameworks.deepspeed.releases import ONE_PASS, SMALL_BUFFERS, WHOLE_SUMS
from hostadam._frameworks.deepspeed.resident_state import GpuShare, ResidentState
from hostadam._frameworks.deepspeed.small_buffers import (
    SmallBuffers,
    SmallBuffersStage1And2,
    SmallBuffersStage3,
)
from hostadam._frameworks.deepspeed.whole_sums import WholeSums
from hostadam._frameworks.patching import Function, wrapped
from hostadam._host import memory


def _why_separate_passes(engine: Any, kind: type) -> str | None:
    accelerator = importlib.import_module("deepspeed").get_accelerator().device_name()
    weights = engine.zero_offload_param()
    autocasts = getattr(engine, "torch_autocast_enabled", lambda: False)()
    causes = {
        "torch_autocast's GradScaler needs them": (
            autocasts and engine.torch_autocast_dtype() == torch.float16
        ),
        "the weights are on NVMe": weights is not None and weights.device == "nvme",
        "DeepCompile manages the gradients": engine._config.compile_config.deepcompile,
        "hostadam cannot write to this accelerator": (
            accelerator not in ("cpu", "cuda") or torch.version.hip
        ),
    }
    cause = next((cause for cause, holds in causes.items() if holds), None)
    return cause or releases.why_unknown(kind, ONE_PASS)


class Route:
    """Extends the ZeRO optimizer that an engine builds, and remembers what to tell the user."""

    def __init__(self, engine: Any, overlaps: bool) -> None:
        self._engine, self._overlaps = engine, overlaps
        self._why_not_overlapped: str | None = "the config has no offload_optimizer"
        self._notes = ["masters on the device and moments on the host"]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        from deepspeed.runtime.zero import stage3, stage_1_and_2

        with (
            wrapped(stage_1_and_2.DeepSpeedZeroOptimizer, "__init__", self._construct),
            wrapped(stage3.DeepSpeedZeroOptimizer_Stage3, "__init__", self._construct),
        ):
            yield

    def describe(self) -> str:
        notes = [f"ZeRO stage {self._engine.zero_optimization_stage()}", *self._notes]
        if self._overlaps:
            cause = self._why_not_overlapped
            notes.append(f"not overlapped, as {cause}" if cause else "overlapped")
        numel, nbytes = footprint.of(self._engine)
        size = f"this rank updates {numel:,} parameters, in {memory.gib(nbytes)} of host memory"
        return f"{', '.join(notes)}; {size}"

    def _construct(self, initialize: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        engine, kind = self._engine, type(zero)
        stage = engine.zero_optimization_stage()
        ResidentState.add_to(zero)
        if not engine.zero_use_cpu_optimizer():
            initialize(zero, *args, **kwargs)
            return

        why_separate = _why_separate_passes(engine, kind)
        why_large = why_separate or releases.why_unknown(kind, SMALL_BUFFERS)
        if stage == 3 and engine.zero_partial_offload() != 1:
            why_large = "offload_optimizer.ratio is below 1"
        if why_large:
            initialize(zero, *args, **kwargs)
        else:
            (SmallBuffersStage3 if stage == 3 else SmallBuffersStage1And2).add_to(zero)
            SmallBuffers.construct(zero, initialize, *args, **kwargs)
        # ZeRO-3 would otherwise pass the keywords of its own one-pass step.
        vars(zero)["deepspeed_adam_offload"] = False

        if why_separate:
            self._notes = [f"in DeepSpeed's separate passes, as {why_separate}"]
            self._why_not_overlapped = "that needs one pass"
        else:
            (OnePassStage3 if stage == 3 else OnePassStage1And2).add_to(zero)
            self._notes = ["in one pass"]
            if why_large:
                self._notes.append(f"with DeepSpeed's fp32 gradients, as {why_large}")
            gathers = stage < 3 and max(zero.partition_count) > 1
            self._why_not_overlapped = "the ranks gather all weights at once" if gathers else None
            if self._overlaps and not gathers:
                (OverlapStage3 if stage == 3 else Overlap).add_to(zero)

        if hasattr(zero, "backup_optimizer") and hasattr(zero, "_move_state_to_backup_optimizer"):
            GpuShare.add_to(zero)
        if stage == 2 and releases.why_unknown(kind, WHOLE_SUMS) is None:
            WholeSums.add_to(zero)
            if engine.gradient_accumulation_steps() > 2:
                self._notes.append("summing the micro-batches that this release would drop")
