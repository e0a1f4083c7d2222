"""The update of a parameter whose state is on its GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from hostadam import _core
from hostadam._state import schema
from hostadam._state.schema import State
from hostadam._step import delegated
from hostadam._torch import layouts, shards


class OnGpu(NamedTuple):
    """A parameter that torch's fused kernel updates on its GPU, at fp32 precision."""

    param: Tensor
    grad: Tensor
    options: _core.Options
    amsgrad: bool
    slice_elements: int

    def update(self, state: State, grad_multiplier: float) -> None:
        weight = shards.local(self.param)
        arrays = {key: shards.local_array(state[key]) for key in schema.KEYS if key in state}
        arrays.update(weight=weight, grad=layouts.restrided(self.grad, weight.stride()))
        # All of them have one layout, so equal offsets hold the same element.
        flat = [
            t.as_strided((t.numel(),), (1,)).split(self.slice_elements) for t in arrays.values()
        ]
        for parts in zip(*flat, strict=True):
            self._update_slice(dict(zip(arrays, parts, strict=True)), state, grad_multiplier)
        delegated.count_step(state, self.param)

    def _update_slice(self, part: State, state: State, multiplier: float) -> None:
        weight, remainder = part["weight"], part.get("remainder")
        # The model's weight is the truth, and the low bits count only where they still suit it.
        master = weight.float()
        if _core.MASTER_KEY in part:
            stored = part[_core.MASTER_KEY]
            master = torch.where(stored.to(weight.dtype) == weight, stored, master, out=stored)
        elif remainder is not None:
            master.view(torch.int32).add_(remainder.masked_fill_(weight == 0, 0))

        grad = part["grad"].to(torch.float32, copy=multiplier != 1.0)
        if multiplier != 1.0:
            grad.mul_(multiplier)
        moments = {**part, "step": state["step"]}
        delegated.torchs_update(master, grad, moments, self.options, self.amsgrad, fused=True)

        if remainder is not None:
            # CUDA's own NaN has every bit set, and would carry into the sign.
            bits = master.masked_fill_(master.isnan(), torch.nan).view(torch.int32)
            bits.sub_(remainder.copy_(bits))
        if master is not weight:
            weight.copy_(master)
