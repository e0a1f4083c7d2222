"""Writes a prepared plan: first the kernel's lane, which is the batch, and then torch's lanes."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from hostadam import _core
from hostadam._step.failure import FailureLatch
from hostadam._step.plan import FullPlan, Plan
from hostadam._step.request import Segments, StepRequest
from hostadam._step.stats import NativeSeconds
from hostadam._torch import private, watching


class Later(NamedTuple):
    """The queue that is to run the kernel's lane, and the order of the batch's positions there."""

    background: _core.Background
    order: list[int]


def write(
    plan: Plan, request: StepRequest, engine: _core.Engine, latch: FailureLatch, later: Later | None
) -> NativeSeconds:
    """The request's multiplier includes any clipping."""
    batch, multiplier, segments = plan.batch, request.grad_multiplier, request.segments
    # This comes first, so that the usual step ends with one call that Ctrl-C cannot cut short.
    private.increment_versions(plan.params)
    if segments is None and not plan.has_other_writes:
        if later is None:
            return batch.run(engine, multiplier)
        # The queue asks each tensor for its storage, which no subclass needs to hear of.
        with watching.no_torch_functions():
            batch.submit(later.background, multiplier, later.order)
        return ()

    assert isinstance(plan, FullPlan)
    if segments is None:
        runs = (batch.run, engine) if later is None else (batch.submit, later.background)
        seconds = latch.write(*runs, multiplier, *(() if later is None else (later.order,)))
    else:
        work = multiplier, _native_segments(plan, segments), segments.clear_grads
        if later is None:
            seconds = latch.write(batch.run_segments, engine, *work)
        else:
            seconds = latch.write(batch.submit_segments, later.background, *work)

    with torch.no_grad():
        for weight, contiguous in plan.copied_weights:
            weight.data.copy_(contiguous)
        for lane, state in plan.torch_lanes:
            private.increment_versions([lane.param])
            lane.update(state, multiplier)
    latch.end_writes()
    return seconds or ()


def _native_segments(plan: FullPlan, given: Segments) -> list[tuple[int, int, int, Tensor | None]]:
    """Raises ValueError unless the segments cover each parameter of the plan exactly once."""
    params = plan.params
    positions = {id(param): index for index, param in enumerate(params)}
    if any(id(segment.param) not in positions for segment in given.segments):
        raise ValueError("hostadam: a segment belongs to no parameter that has a gradient")
    found = [(positions[id(p)], start, numel, target) for p, start, numel, target in given.segments]
    ranges = defaultdict(list)
    for index, start, numel, _ in found:
        ranges[index].append((start, start + numel))
    for index, param in enumerate(params):
        in_order = sorted(ranges[index])
        if [start for start, _ in in_order] + [param.numel()] != [0] + [end for _, end in in_order]:
            raise ValueError(f"hostadam: the segments do not cover parameter {index} exactly once")
    return found
