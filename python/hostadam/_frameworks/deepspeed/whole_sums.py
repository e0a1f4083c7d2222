"""Repairs ZeRO-2's gradient accumulation under offload in DeepSpeed 0.18.9 and earlier.

Those releases add the host's running sum to each new gradient, but store the result only in a
step's first micro-batch. A step then sees its first and its last micro-batch, and no other.
"""

from typing import Any

from torch import Tensor

from hostadam._frameworks.deepspeed.mixin import Mixin
from hostadam._frameworks.patching import replaced


class WholeSums(Mixin):
    def set_up(self) -> None:
        self._summed: set[int] = set()

    def async_accumulate_grad_in_cpu_via_gpu(self, param: Tensor) -> None:
        """DeepSpeed's method stores the gradient in micro-step 0, and adds to it in any other."""
        for micro_step in (1, 0) if id(param) in self._summed else (0,):
            with replaced(self, "micro_step_id", micro_step):
                super().async_accumulate_grad_in_cpu_via_gpu(param)
        self._summed.add(id(param))

    def step(self, closure: Any = None) -> Any:
        self._summed.clear()
        return super().step(closure)
