"""Chooses how a ZeRO optimizer runs on hostadam, from its config and its release."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from hostadam import _features
from hostadam._features import Feature
from hostadam._frameworks import switch
from hostadam._frameworks.deepspeed import footprint, mixin, releases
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
from hostadam._frameworks.patching import Function
from hostadam._host import memory

_CONSTRUCTORS = [mixin.row(class_name, "__init__") for class_name in mixin.MODULES]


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


def _overlap(zero: Any, stage: int) -> str | None:
    """Adds the mixin, or says why it cannot."""
    if stage < 3 and max(zero.partition_count) > 1:
        return "the ranks gather all weights at once"
    kind = OverlapStage3 if stage == 3 else Overlap
    switch.require(Feature.OVERLAP)
    needed = {Feature.OVERLAP, *[Feature.ZERO3_OVERLAP] * (stage == 3)}
    if method := kind.lacks_in(zero):
        return f"this release has no {method}"
    if not needed.isdisjoint(_features.unavailable):
        return "a patch that it needs is missing"
    kind.add_to(zero)
    return None


class Route:
    """The mixins that one engine's ZeRO optimizer gets, and what to tell the user about them."""

    def __init__(self, engine: Any, overlaps: bool) -> None:
        self._engine, self._overlaps = engine, overlaps
        self._why_not_overlapped: str | None = "the config has no offload_optimizer"
        self._notes = ["masters on the device and moments on the host"]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for constructor in _CONSTRUCTORS:
                importlib.import_module(constructor.module)
                stack.enter_context(constructor.wrapped(self._construct))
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
            if self._overlaps:
                self._why_not_overlapped = _overlap(zero, stage)

        if hasattr(zero, "backup_optimizer") and hasattr(zero, "_move_state_to_backup_optimizer"):
            GpuShare.add_to(zero)
        if stage == 2 and releases.why_unknown(kind, WHOLE_SUMS) is None:
            WholeSums.add_to(zero)
            if engine.gradient_accumulation_steps() > 2:
                self._notes.append("summing the micro-batches that this release would drop")
