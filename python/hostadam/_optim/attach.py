"""The one door through which framework code reaches past the optimizer's public surface."""

import functools
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _options
from hostadam._optim import registry
from hostadam._optim.adam import Adam
from hostadam._optim.attach_overlap import is_overlapping
from hostadam._optim.registry import on_each_optimizer
from hostadam._overlap.pieces import BackgroundPieces
from hostadam._overlap.settings import BYTES_IN_FLIGHT
from hostadam._state import schema
from hostadam._state.loading import private_dicts
from hostadam._state.profile import Profile
from hostadam._step.request import Piece, Pieces, StepRequest
from hostadam._torch import layouts, private, shards

__all__ = [
    "BYTES_IN_FLIGHT",
    "Piece",
    "Pieces",
    "Profile",
    "StepRequest",
    "on_each_optimizer",
    "private_dicts",
]


def ours(optimizer: Any) -> Adam | None:
    """Returns the hostadam optimizer that `optimizer` is, or that Accelerate's wrapper holds."""
    for candidate in (optimizer, getattr(optimizer, "optimizer", None)):
        if isinstance(candidate, Adam):
            return candidate
    return None


def live_optimizers() -> list[Any]:
    return list(registry.live)


def set_profile(optimizer: Adam, profile: Profile) -> None:
    """Raises ValueError if the optimizer already uses something that the profile refuses."""
    optimizer._runner.set_profile(profile, optimizer.param_groups)


def requested(optimizer: Adam, request: StepRequest) -> AbstractContextManager[None]:
    """Has each `step()` in the block follow `request`, for a framework that passes no arguments."""
    return optimizer._runner.requested(request)


def allow_background_pieces(optimizer: Adam) -> BackgroundPieces:
    """From now on `Pieces.in_background` takes effect. The result has the ways to wait."""
    runner = optimizer._runner
    executor = BackgroundPieces(runner.engine, runner.latch)
    runner.replace_executor(lambda: executor)
    return executor


def zeros(optimizer: Adam, numel: int, dtype: torch.dtype) -> Tensor:
    """Returns a flat host tensor from the optimizer's pool, or raises MemoryError."""
    array = schema.Array("buffer", torch.empty(numel, device="meta"), dtype)
    return optimizer._runner.store.allocate([array])[0]


def create_state(optimizer: Adam) -> None:
    """Gives a new optimizer the state that a load can fill. torch would step on zero gradients,
    which it allocates on the GPU beside its copy of the weights."""
    optimizer._runner.create_state(optimizer.param_groups, optimizer.state)


def adopt(optimizer: Any, kind: type[Adam], **options: Any) -> None:
    """Turns another library's Adam into a `kind` in place, so that a scheduler keeps its hold.

    `options` are hostadam's own arguments. An error changes nothing.
    """
    blank = kind([{"params": []}], **options)
    defaults = {**blank.defaults, **optimizer.defaults, "capturable": False}
    if hasattr(optimizer, "adam_w_mode"):
        defaults["decoupled_weight_decay"] = bool(optimizer.adam_w_mode)
    groups = [
        _options.normalized({**defaults, **g, "capturable": False}) for g in optimizer.param_groups
    ]

    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        group.update(settings)
    optimizer.__class__ = kind
    vars(optimizer).update(defaults=defaults, _runner=blank._runner)
    registry.add(optimizer)
    if "step" in vars(optimizer):
        # This is a scheduler's wrapper, which would go on calling the old class's step.
        @functools.wraps(vars(optimizer)["step"])
        def step(*args: Any, **kwargs: Any) -> Any:
            private.note_step_for_schedulers(optimizer)
            return type(optimizer).step(optimizer, *args, **kwargs)

        vars(optimizer)["step"] = step


def disown(optimizer: Any, kind: type, defaults: dict[str, Any]) -> None:
    """Undoes `adopt` for an optimizer with no state, given the class and defaults that it had."""
    optimizer.overlap(None)
    for group in optimizer.param_groups:
        for key in optimizer.defaults.keys() - defaults.keys():
            group.pop(key, None)
    registry.live.discard(optimizer)
    optimizer.__class__ = kind
    vars(optimizer).update(defaults=defaults)
    del vars(optimizer)["_runner"]


class Size(NamedTuple):
    """The elements that a rank trains, and the host bytes that they will take."""

    elements: int
    nbytes: int
    # Overlap may sum micro-batches in a wider dtype than that of one gradient.
    nbytes_with_accumulation: int


def expected_size(optimizer: Adam) -> Size:
    elements, state, gradients, sums = 0, 0.0, 0, 0
    is_wide = optimizer._runner.accumulation_dtype == "float32"
    for group in optimizer.param_groups:
        precision = _options.Precision.of(group)
        for param in (p for p in group["params"] if p.requires_grad):
            # ZeRO-3 empties each parameter, and notes its size.
            count = getattr(param, "ds_numel", None) or shards.local(param).numel()
            elements += count
            if param.dtype in layouts.KERNEL_DTYPES and not shards.is_delegated(param):
                state_dtype, weight_bits = schema.precision_for(param, precision)
                width = schema.bytes_per_element(state_dtype, param.dtype, weight_bits)
                state += count * (width + torch.float32.itemsize * group["amsgrad"])
                gradients += count * (param.dtype if is_wide else torch.bfloat16).itemsize
                sums += count * (torch.float32 if is_wide else torch.bfloat16).itemsize
    overlaps = is_overlapping(optimizer)
    return Size(elements, round(state + overlaps * gradients), round(state + overlaps * sums))
