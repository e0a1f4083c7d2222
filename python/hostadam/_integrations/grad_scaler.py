"""FSDP1's ShardedGradScaler."""

from types import ModuleType
from typing import Any

import torch

from hostadam._integrations.patching import Function, around, ours, replaced


def patch(module: ModuleType) -> None:
    @around(module.ShardedGradScaler, "_check_inf_per_device")
    def agree_on_an_overflow(check: Function, self: Any, optimizer: Any) -> Any:
        """The scaler tells the other ranks of an overflow only in `unscale_`, which it leaves out
        for an optimizer that unscales by itself. With a scale of 1, that call only checks."""
        if ours(optimizer) is None:
            return check(self, optimizer)
        record = self._per_optimizer_states[id(optimizer)]
        stage = record["stage"]
        with replaced(self, "_scale", torch.ones_like(self._scale)):
            self.unscale_(optimizer)
        record["stage"] = stage
        return record["found_inf_per_device"]
