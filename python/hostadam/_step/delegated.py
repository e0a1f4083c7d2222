"""torch's own update, for the parameters that the kernel cannot take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from hostadam import _core, _options
from hostadam._state import entries
from hostadam._state.schema import State
from hostadam._torch import layouts, shards


class Delegated(NamedTuple):
    """An fp64, complex or quantized parameter. Its state stays on its device."""

    param: Tensor
    grad: Tensor
    options: _core.Options
    amsgrad: bool

    def check(self) -> None:
        """Raises ValueError with the cause if torch would fail in the middle of the update."""
        for name, tensor in (("it", self.param), ("its gradient", self.grad)):
            part = shards.local(tensor)
            if not layouts.is_opaque(part) and (problem := layouts.unreadable(part)):
                raise ValueError(f"{name} {problem}")
        for name in ("shape", "dtype", "device"):
            if (theirs := getattr(self.grad, name)) != (ours := getattr(self.param, name)):
                raise ValueError(f"its gradient has {name} {theirs}, not {ours}")

    def update(self, state: State, grad_multiplier: float) -> None:
        options = self.options
        steps = _options.number("step", state["step"])
        # After infinitely many steps, both bias corrections are 1.
        counted = steps if options.bias_correction else math.inf
        adam(
            [self.param],
            [self.grad if grad_multiplier == 1.0 else self.grad * grad_multiplier],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [state["max_exp_avg_sq"]] if self.amsgrad else [],
            [torch.tensor(counted, dtype=torch.float64, device="cpu")],
            foreach=False,
            has_complex=self.param.is_complex(),
            decoupled_weight_decay=options.decoupled_weight_decay,
            amsgrad=self.amsgrad,
            beta1=options.beta1,
            beta2=options.beta2,
            lr=options.lr,
            weight_decay=options.weight_decay,
            eps=options.eps,
            maximize=options.maximize,
        )
        state["step"] = entries.counter(steps + 1, isinstance(state["step"], int), self.param)
