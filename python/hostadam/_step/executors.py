"""The ways in which a plan becomes writes."""

from collections import defaultdict

import torch
from torch import Tensor

from hostadam import _core
from hostadam._options import Group
from hostadam._step.failure import FailureLatch
from hostadam._step.gpu_state import GpuState
from hostadam._step.plan import FullPlan, Plan, States, ready_plan
from hostadam._step.request import CopyCallbacks, Pieces, StepRequest
from hostadam._step.stats import NativeSeconds
from hostadam._torch import private, shards


class Executor:
    """Updates every weight before `step()` returns.

    A subclass that works in the background overrides the methods that do nothing here.
    """

    def __init__(
        self, engine: _core.Engine, latch: FailureLatch, gpu_state: GpuState | None = None
    ) -> None:
        self._engine, self._latch = engine, latch
        self._gpu_state = GpuState(0) if gpu_state is None else gpu_state

    @property
    def is_closed(self) -> bool:
        """The runner replaces an executor that has been closed."""
        return False

    @property
    def is_optional(self) -> bool:
        """Whether it gives way to a framework that rules it out."""
        return False

    @property
    def has_begun_a_step(self) -> bool:
        """Whether it has started updates that the next `step()` is to finish."""
        return False

    @property
    def gradient_bytes(self) -> int:
        """The host memory that it holds for gradients."""
        return 0

    def hidden_state(self) -> States:
        """Returns the arrays that it has taken out of the optimizer's state until `step()`."""
        return {}

    def stats(self) -> dict[str, float] | None:
        return None

    def follow_groups(self) -> None:
        """Takes notice of a change among the parameters of the optimizer's groups."""

    def forward_rank(self, param: Tensor) -> float:
        """Returns a lower number for a parameter that a forward needs sooner, if that is known."""
        return 0

    def wait(self) -> None:
        """Returns when no work is left in the background."""

    def check_between_steps(self, event: str) -> None:
        """Raises RuntimeError, which names the event, if a part of the next step has begun."""

    def abandon_step(self) -> None:
        """Forgets a step that has begun or failed, because a state dict is about to be loaded."""

    def close(self) -> None:
        """Finishes its work, and leaves the parameters as the immediate executor expects them."""

    def plan(self, groups: list[Group], state: States, request: StepRequest) -> Plan:
        """Checks every tensor of a step, and writes nothing."""
        is_usual = request.weight_copy is None and not self._gpu_state.budget
        if is_usual and (ready := ready_plan(groups, state)):
            return ready
        with torch.no_grad():
            # A copy of a gradient that another optimizer has offloaded is an ordinary tensor.
            plan = FullPlan(groups, state, True, Tensor.clone, self._gpu_state)
        if request.weight_copy is not None:
            plan.check_copyable()
        return plan

    def apply(self, plan: Plan, request: StepRequest) -> NativeSeconds:
        """Writes the step. The plan has been prepared, and the multiplier includes any clipping."""
        multiplier, weight_copy = request.grad_multiplier, request.weight_copy
        # This comes first, so that the usual step ends with one call that Ctrl-C cannot cut short.
        private.increment_versions(plan.params)
        if weight_copy is None and not plan.has_other_writes:
            return [plan.batch.run(self._engine, multiplier)]

        assert isinstance(plan, FullPlan)
        if weight_copy is None:
            seconds = [self._latch.write(plan.batch.run, self._engine, multiplier)]
        elif isinstance(weight_copy, Pieces):
            seconds = self._run_pieces(plan, multiplier, weight_copy)
        else:
            seconds = self._run_with_callbacks(plan, multiplier, weight_copy)
        self._finish_writes(plan, multiplier)
        return seconds

    @torch.no_grad()
    def _finish_writes(self, plan: FullPlan, multiplier: float) -> None:
        """Does the writes that follow the batch's, and marks the step as whole."""
        if plan.copied_weights:
            self.wait()
        for weight, contiguous in plan.copied_weights:
            weight.data.copy_(contiguous)
        for delegated, state in plan.delegated:
            private.increment_versions([delegated.param])
            delegated.update(state, multiplier)
        self._latch.end_writes()

    def _run_pieces(self, plan: FullPlan, multiplier: float, copy: Pieces) -> NativeSeconds:
        arguments = self._engine, multiplier, native_pieces(plan, copy), copy.clear_grads
        seconds = self._latch.write(plan.batch.run_pieces, *arguments)
        plan.batch.advance()
        return [seconds]

    def _run_with_callbacks(
        self, plan: FullPlan, multiplier: float, copy: CopyCallbacks
    ) -> NativeSeconds:
        seconds = []
        for index, param in enumerate(plan.params):
            total = shards.local(param).numel()
            for start in range(0, total, copy.piece_numel):
                count = min(copy.piece_numel, total - start)
                target = copy.before(param, start, count)
                if target.shape != (count,):
                    raise ValueError(f"a piece of {count} has shape {list(target.shape)}")
                arguments = self._engine, multiplier, [(index, start, count, target)], False
                seconds.append(self._latch.write(plan.batch.run_pieces, *arguments))
                copy.after(param, start, count, target)
        plan.batch.advance()
        return seconds


def native_pieces(plan: FullPlan, copy: Pieces) -> list[tuple[int, int, int, Tensor | None]]:
    """Raises ValueError unless the pieces cover each parameter of the plan exactly once."""
    params = plan.params
    positions = {id(param): index for index, param in enumerate(params)}
    if any(id(piece.param) not in positions for piece in copy.pieces):
        raise ValueError("hostadam: a piece belongs to no parameter that has a gradient")
    pieces = [(positions[id(p)], start, numel, target) for p, start, numel, target in copy.pieces]
    ranges = defaultdict(list)
    for index, start, numel, _ in pieces:
        ranges[index].append((start, start + numel))
    for index, param in enumerate(params):
        in_order = sorted(ranges[index])
        if [start for start, _ in in_order] + [param.numel()] != [0] + [end for _, end in in_order]:
            raise ValueError(f"hostadam: the pieces do not cover parameter {index} exactly once")
    return pieces
