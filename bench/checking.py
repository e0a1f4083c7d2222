"""Checks each contender of bench/step.py against torch's unfused AdamW before it is timed."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import peers
import workloads

CHECKED_STEPS = 2
CHECKED_ELEMENTS = 1 << 16
# After two roundings: the relative error of a moment, and the size below which int8 loses it.
STATE_ERRORS = {"float32": (1e-4, 0.0), "bfloat16": (2**-6, 0.0), "int8": (0.27, 1e-6)}


def tail(tensor: Tensor) -> Tensor:
    """The last rows of a tensor, on which results are checked."""
    rows = torch.atleast_1d(tensor.detach())
    return rows[-max(CHECKED_ELEMENTS // rows[0].numel(), 1) :]  # type: ignore[no-any-return]


class Checker:
    """torch's unfused AdamW on the tail of each tensor."""

    def __init__(
        self, params: list[Tensor], grads: list[Tensor], max_norm: float | None, amsgrad: bool
    ) -> None:
        self.params = params
        self.starts = [tail(p).clone() for p in params]
        factor = 1.0
        if max_norm is not None:
            pieces = (piece for g in grads for piece in g.view(-1).split(1 << 22))
            norm = math.sqrt(sum(piece.double().square().sum().item() for piece in pieces))
            factor = min(max_norm / norm, 1.0)
        self.weights = workloads.with_grads(
            [start.float().clone() for start in self.starts],
            [tail(g).float() * factor for g in grads],
        )
        self.reference = torch.optim.AdamW(self.weights, amsgrad=amsgrad, **peers.SETTINGS)
        for _ in range(CHECKED_STEPS):
            self.reference.step()

    def run(self, step: Callable[[], object], masters: list[Tensor]) -> None:
        """Takes the checked steps from the first weights, which go into `masters` too."""
        for param, master, start in zip(self.params, masters, self.starts, strict=True):
            tail(param).copy_(start)
            tail(master).copy_(start)
        for _ in range(CHECKED_STEPS):
            step()

    def check(
        self, name: str, states: Iterable[Any], error: float, floor: float, weight_bits: int = 32
    ) -> None:
        # A weight of 16 bits is off by up to its last place at each step, which may also be the
        # last place of a larger earlier value.
        roundings = CHECKED_STEPS if weight_bits == 16 else 1
        earlier = 2 * peers.SETTINGS["lr"] * 2**-7 * (weight_bits == 16)
        for param, state, weight in zip(self.params, states, self.weights, strict=True):
            expected = self.reference.state[weight]
            for ours, theirs, rtol, atol in (
                (
                    param,
                    weight,
                    roundings * torch.finfo(param.dtype).eps,
                    1e-5 + 2e-3 * error + 1e3 * floor + earlier,
                ),
                (state["exp_avg"], expected["exp_avg"], error, floor),
                (state["exp_avg_sq"], expected["exp_avg_sq"], 2 * error, floor**2),
            ):
                if not torch.allclose(tail(ours).float(), theirs, rtol=rtol, atol=atol):
                    raise AssertionError(f"{name} is wrong")
