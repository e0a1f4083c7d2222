"""Runs an unchanged DeepSpeed program's offloaded Adam on hostadam."""

import importlib

import torch

from hostadam import _options
from hostadam._frameworks.deepspeed import takeover

__all__ = ["disable", "enable"]


def enable(
    *,
    state_dtype: str | torch.dtype = "float32",
    seed: int = 0,
    num_threads: int | None = None,
    overlap: bool = False,
) -> None:
    """From now on, an engine with `offload_optimizer` and Adam or AdamW steps on hostadam.

    That holds whether the optimizer comes from the JSON, the caller or Accelerate. Call it before
    the optimizer is built. Each engine logs one line: what was taken over, or why not.

    Args:
        state_dtype, seed, num_threads: as for `hostadam.Adam`. A value in the JSON comes first, and
            an optimizer that is already hostadam's keeps its own.
        overlap: hides the update behind the next forward, with the same results. It applies to
            ZeRO-3, and to ZeRO-1 and ZeRO-2 on one rank.
    """
    options = {
        "state_dtype": _options.state_dtype(state_dtype),
        "seed": _options.seed(seed),
        "num_threads": _options.positive_integer(num_threads, "num_threads"),
        "overlap": _options.flag("overlap", overlap),
    }
    importlib.import_module("deepspeed")
    takeover.enable(**options)


def disable() -> None:
    """Undoes `enable` for optimizers and engines that are built from now on."""
    takeover.disable()
