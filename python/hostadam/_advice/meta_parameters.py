"""Warns of parameters that a device map has left on `meta`, where they never train."""

import contextlib
import logging
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from hostadam import _options
from hostadam._advice import front_ends
from hostadam._torch import traces

_log = logging.getLogger("hostadam")


def left_by_a_device_map(modules: Iterable[nn.Module]) -> set[int]:
    """Returns the ids of the parameters that Accelerate loads anew for each forward.

    A model that is built on `meta` to be given its weights later has none.
    """
    is_offloaded = getattr(sys.modules.get("accelerate.utils"), "has_offloaded_params", None)
    offloaded = filter(is_offloaded, modules) if is_offloaded else ()
    return {id(param) for module in offloaded for param in module.parameters() if param.is_meta}


def _check(optimizer: Any) -> None:
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if not any(param.is_meta for param in trained):
        return
    modules = traces.live_modules()
    left = left_by_a_device_map(modules)
    if count := sum(param.numel() for param in trained if id(param) in left):
        remedy = "Load the model without device_map, or with one that names only GPUs."
        if any(param.element_size() == 4 for param in trained):
            setting = front_ends.in_use([], modules).bf16_weights
            remedy += f" Its weights are fp32, and take half as much in bf16: {setting}."
        _log.warning(
            "hostadam: %s of the optimizer's %s parameters will never train, because the model's "
            "device map found no room for them on the GPU and has left them on meta. %s",
            _options.shortened(count),
            _options.shortened(sum(param.numel() for param in trained)),
            remedy,
        )


def warn(optimizer: Any) -> None:
    """A fault in this must not stop the job."""
    with contextlib.suppress(Exception):
        _check(optimizer)
