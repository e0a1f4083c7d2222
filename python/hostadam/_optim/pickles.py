"""Opens whole optimizers that were pickled before the package had its present modules.

Such a pickle is a checkpoint. It names its classes by their modules of that time.
"""

import sys
from types import ModuleType
from typing import Any

_LATER_SETTINGS = {"overlap": False, "accumulation_dtype": "float32", "gpu_state_bytes": 0}


class _OldRuntime:
    """Receives the arguments and the attributes of `hostadam._runtime.Runtime`."""

    def __init__(self, num_threads: Any, max_grad_norm: Any, grad_norm_group: Any) -> None:
        self.num_threads = num_threads
        self.max_grad_norm = max_grad_norm
        self.grad_norm_group = grad_norm_group


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the argument of `__setstate__` in today's form."""
    state = dict(state)
    if "_runtime" in state:
        settings = dict(vars(state.pop("_runtime")))
        state["hostadam_settings"] = {
            **_LATER_SETTINGS,
            **settings,
            "profile": {"int_steps": settings["int_steps"]},
        }
    return state


def register_old_modules(adam: ModuleType, deepspeed_classes: ModuleType) -> None:
    runtime = ModuleType("hostadam._runtime")
    vars(runtime)["Runtime"] = _OldRuntime
    sys.modules["hostadam._runtime"] = runtime
    sys.modules["hostadam._optimizer"] = adam
    sys.modules["hostadam._stock"] = deepspeed_classes
