"""Turns another library's Adam into ours in place, so that a scheduler keeps its hold on it."""

import functools
from typing import Any

from hostadam import _options
from hostadam._optimizer import Adam, AdamW
from hostadam._stock import DeepSpeedCPUAdam, FusedAdam

# Exact classes only: a subclass may step in its own way.
_COUNTERPARTS: dict[str, type[Adam]] = {
    "torch.optim.adam.Adam": Adam,
    "torch.optim.adamw.AdamW": AdamW,
    "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam": DeepSpeedCPUAdam,
    "deepspeed.ops.adam.fused_adam.FusedAdam": FusedAdam,
}


def class_name(optimizer: Any) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def can_adopt(optimizer: Any) -> bool:
    return class_name(optimizer) in _COUNTERPARTS


def adopt(optimizer: Any) -> None:
    blank = _COUNTERPARTS[class_name(optimizer)]([{"params": []}])
    defaults = {**blank.defaults, **optimizer.defaults, "capturable": False}
    if hasattr(optimizer, "adam_w_mode"):
        defaults["decoupled_weight_decay"] = bool(optimizer.adam_w_mode)
    groups = [
        _options.normalized({**defaults, **g, "capturable": False}) for g in optimizer.param_groups
    ]

    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        group.update(settings)
    optimizer.__class__ = type(blank)
    optimizer.defaults = defaults
    optimizer._runtime = blank._runtime
    if "step" in vars(optimizer):
        # A scheduler's wrapper, which would go on calling the old class's step.
        @functools.wraps(vars(optimizer).pop("step"))
        def step(*args: Any, **kwargs: Any) -> Any:
            optimizer._opt_called = True
            return type(optimizer).step(optimizer, *args, **kwargs)

        optimizer.step = step
