"""Stops a job before its first backward if its state will not fit in RAM."""

import weakref
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from hostadam._optim import attach

_FEWEST_ELEMENTS = 1 << 20


def check_before_training(optimizer: Any) -> None:
    """The verdict waits for a forward, since a framework may yet shard or freeze the parameters."""
    if attach.expected_size(optimizer).elements < _FEWEST_ELEMENTS:
        return
    try:
        attach.check_host_memory(optimizer)
    except MemoryError:
        reference = weakref.ref(optimizer)

        def check(*_: Any) -> None:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                hook.remove()
                if (alive := reference()) is not None:
                    attach.check_host_memory(alive)

        hook = register_module_forward_pre_hook(check)
        weakref.finalize(optimizer, hook.remove).atexit = False
