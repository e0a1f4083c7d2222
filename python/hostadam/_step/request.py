"""What a caller asks of one step, beyond the gradients and the parameter groups."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """A range of the elements of a contiguous fp32 parameter on the CPU."""

    param: Tensor
    start: int
    numel: int
    # This contiguous tensor, on any device, also receives the new weights in its own dtype.
    target: Tensor | None = None


class Pieces(NamedTuple):
    """Updates the parameters in this order of pieces, which must cover each exactly once."""

    pieces: Sequence[Piece]
    clear_grads: bool = False
    # Returns at once, and leaves the update to the background thread.
    in_background: bool = False


class CopyCallbacks(NamedTuple):
    """This is the `bf16_copy` argument of DeepSpeedCPUAdam's step.

    `before(param, start, count)` gives the CPU tensor to write a piece to, and
    `after(param, start, count, piece)` is told when it is written.
    """

    piece_numel: int
    before: Callable[[Tensor, int, int], Tensor]
    after: Callable[[Tensor, int, int, Tensor], object]


class StepRequest(NamedTuple):
    """GradScaler's attributes and DeepSpeed's keywords are both translated into this."""

    grad_multiplier: float = 1.0
    # The caller has found that the gradients are not finite, so the step is to be skipped.
    overflowed: bool = False
    # Asks for the new weights in a second dtype too.
    weight_copy: Pieces | CopyCallbacks | None = None


PLAIN = StepRequest()
