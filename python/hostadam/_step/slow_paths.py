"""Tells the user, once for each optimizer, of what makes its steps slower than they could be."""

import logging

from hostadam._host import memory
from hostadam._step.plan import FullPlan

_log = logging.getLogger("hostadam")


class SlowPathLog:
    """A record of the slow paths that the user has been told of."""

    def __init__(self) -> None:
        self._has_named_delegated = self._has_named_moved = False

    def report(self, plan: FullPlan) -> None:
        if not self._has_named_delegated and (names := plan.delegated_names()):
            self._has_named_delegated = True
            _log.warning(
                "hostadam: torch's own Adam updates %s%s, and keeps that state on the parameter's "
                "device, because the kernel takes only dense fp32, bf16 and fp16 tensors",
                *(names[0], f" and {len(names) - 1} more" if names[1:] else ""),
            )
        if not self._has_named_moved and (nbytes := plan.state_bytes_on_a_gpu()):
            self._has_named_moved = True
            _log.warning(
                "hostadam: this step found %s of optimizer state on a GPU, and copies it back to "
                "the host. RL trainers put it there at each phase when their own optimizer offload "
                "is on, as verl's optimizer_offload does. That takes the GPU memory that hostadam "
                "saves, and two copies of the state each time, so turn such a setting off",
                memory.gib(nbytes),
            )
