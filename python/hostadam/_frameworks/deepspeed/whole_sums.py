"""Repairs ZeRO-2's gradient accumulation under offload in DeepSpeed 0.18.9 and earlier.

Those releases add the host's running sum to each new gradient, but store the result only in a
step's first micro-batch. A step then sees its first and its last micro-batch, and no other.
"""

from typing import Any

from torch import Tensor

from hostadam._frameworks.deepspeed.mixin import Mixin, overrides
from hostadam._frameworks.deepspeed.releases import STAGE_1_AND_2
from hostadam._frameworks.patching import replaced


class WholeSums(Mixin):
    """The overrides that store the sum after every micro-batch."""

    def set_up(self) -> None:
        self._summed: set[int] = set()

    @overrides(STAGE_1_AND_2)
    def async_accumulate_grad_in_cpu_via_gpu(self, param: Tensor) -> None:
        """DeepSpeed's method stores the gradient in micro-step 0, and adds to it in any other."""
        for micro_step in (1, 0) if id(param) in self._summed else (0,):
            with replaced(self, "micro_step_id", micro_step):
                super().async_accumulate_grad_in_cpu_via_gpu(param)
        self._summed.add(id(param))

    @overrides(STAGE_1_AND_2)
    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._summed.clear()
        return super().step(*args, **kwargs)
