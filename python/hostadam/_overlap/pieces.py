"""Updates fp32 masters piece by piece in the background, for a framework that waits for each."""

import sys
from typing import Any

from torch import Tensor

from hostadam import _core
from hostadam._options import Group
from hostadam._overlap.guard import Guard
from hostadam._step.executors import Executor, native_pieces
from hostadam._step.failure import FailureLatch
from hostadam._step.plan import FullPlan, Plan, States
from hostadam._step.request import Pieces, StepRequest
from hostadam._step.stats import NativeSeconds


class BackgroundPieces(Executor):
    """Whoever uses a tensor of the step first calls `wait_for`, unless `watch_weights` is on."""

    def __init__(self, engine: _core.Engine, latch: FailureLatch) -> None:
        super().__init__(engine, latch)
        self._background = _core.Background(engine, Tensor, sys.maxsize, latch.set)
        self._guard = Guard(self._background)

    def stats(self) -> dict[str, float]:
        return self._guard.stats(self._engine)

    def wait(self) -> None:
        self._guard.wait_and_disarm()
        self._background.await_all()

    def watch_weights(self) -> None:
        """Makes every torch call wait for the pieces that it touches, until the update is over."""
        self._guard.arm()

    def wait_for(self, tensors: Any) -> None:
        """Waits for the pieces that share memory with a tensor in these nested containers."""
        if self._background.await_tensors(tensors, None):
            self.wait()

    def close(self) -> None:
        self.wait()

    def plan(self, groups: list[Group], state: States, request: StepRequest) -> Plan:
        self.wait()
        return super().plan(groups, state, request)

    def _run_pieces(self, plan: FullPlan, multiplier: float, copy: Pieces) -> NativeSeconds:
        if not copy.in_background:
            return super()._run_pieces(plan, multiplier, copy)
        arguments = self._background, multiplier, native_pieces(plan, copy), copy.clear_grads
        self._latch.write(plan.batch.submit_pieces, *arguments)
        return []
