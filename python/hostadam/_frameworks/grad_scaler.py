"""FSDP1's ShardedGradScaler."""

from typing import Any

import torch

from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.patching import Function, replaced
from hostadam._optim.attach import ours


@table.wraps(
    "torch.distributed.fsdp.sharded_grad_scaler",
    "ShardedGradScaler._check_inf_per_device",
    "to tell every rank of an overflow of fp16 gradients",
    needed_for=Feature.UNSCALING,
)
def agree_on_an_overflow(
    check: Function, self: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """The scaler tells the other ranks of an overflow only in `unscale_`, which it leaves out
    for an optimizer that unscales by itself. With a scale of 1, that call only checks."""
    if ours(optimizer) is None:
        return check(self, optimizer, *args, **kwargs)
    record = self._per_optimizer_states[id(optimizer)]
    stage = record["stage"]
    with replaced(self, "_scale", torch.ones_like(self._scale)):
        self.unscale_(optimizer)
    record["stage"] = stage
    return record["found_inf_per_device"]
