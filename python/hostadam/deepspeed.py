"""Runs an unchanged DeepSpeed program's offloaded Adam on hostadam."""

import importlib
from typing import Any

from hostadam._frameworks import switch
from hostadam._frameworks.deepspeed import engine
from hostadam._frameworks.switch import disable

__all__ = ["disable", "enable"]


def enable(**options: Any) -> None:
    """From now on, an engine with `offload_optimizer` and Adam or AdamW steps on hostadam.

    That holds whether the optimizer comes from the JSON, the caller or Accelerate. Call it before
    the optimizer is built. Each engine logs one line: what was taken over, or why not.

    Args:
        options: those of `hostadam.Adam` that DeepSpeed allows. A value in the JSON comes first,
            and an optimizer that is already hostadam's keeps its own. `overlap` applies to ZeRO-3,
            and to ZeRO-1 and ZeRO-2 on one rank.
    """
    engine.check_options(options)
    importlib.import_module("deepspeed")
    switch.turn_on(options, is_for_every_adam=False)
