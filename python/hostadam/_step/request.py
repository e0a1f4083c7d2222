"""What a caller asks of one step, beyond the gradients and the parameter groups."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Segment(NamedTuple):
    """A range of the elements of a contiguous fp32 parameter on the CPU."""

    param: Tensor
    start: int
    numel: int
    # This contiguous tensor, on any device, also receives the new weights in its own dtype.
    target: Tensor | None = None


class Segments(NamedTuple):
    """The order of an update, in segments that cover each parameter exactly once."""

    segments: Sequence[Segment]
    clear_grads: bool = False


class StepRequest(NamedTuple):
    """The form that GradScaler's attributes and DeepSpeed's needs both take."""

    grad_multiplier: float = 1.0
    # The caller has found that the gradients are not finite, so the step is to be skipped.
    overflowed: bool = False
    segments: Segments | None = None


PLAIN = StepRequest()
