"""Runs an unchanged DeepSpeed program's offloaded Adam on hostadam."""

import importlib

from hostadam._frameworks import imports
from hostadam._frameworks.deepspeed import takeover

__all__ = ["disable", "enable"]


def enable() -> None:
    """From now on, an engine with `offload_optimizer` and Adam or AdamW steps on hostadam.

    That holds whether the optimizer comes from the JSON, the caller or Accelerate. Call it before
    the optimizer is built. Each engine logs one line: what was taken over, or why not.
    """
    importlib.import_module("deepspeed")
    imports.catch_up()
    takeover.enable()


def disable() -> None:
    """Undoes `enable` for optimizers and engines that are built from now on."""
    takeover.disable()
