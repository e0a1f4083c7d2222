"""torch's own update, for the parameters that the kernel cannot take."""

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
        grad = self.grad if grad_multiplier == 1.0 else self.grad * grad_multiplier
        torchs_update(self.param, grad, state, self.options, self.amsgrad, fused=False)
        count_step(state, self.param)


def torchs_update(
    weight: Tensor, grad: Tensor, state: State, options: _core.Options, amsgrad: bool, fused: bool
) -> None:
    """Updates the weight and the moments, and leaves `step` as it is."""
    # After so many steps, both bias corrections are 1.
    steps = _options.number("step", state["step"]) if options.bias_correction else 1e30
    dtype, device = (torch.float32, weight.device) if fused else (torch.float64, "cpu")
    adam(
        [weight],
        [grad],
        [state["exp_avg"]],
        [state["exp_avg_sq"]],
        [state["max_exp_avg_sq"]] if amsgrad else [],
        [torch.full((), steps, dtype=dtype, device=device)],
        foreach=False,
        fused=fused,
        has_complex=weight.is_complex(),
        decoupled_weight_decay=options.decoupled_weight_decay,
        amsgrad=amsgrad,
        beta1=options.beta1,
        beta2=options.beta2,
        lr=options.lr,
        weight_decay=options.weight_decay,
        eps=options.eps,
        maximize=options.maximize,
    )


def count_step(state: State, param: Tensor) -> None:
    steps = _options.number("step", state["step"])
    state["step"] = entries.counter(steps + 1, isinstance(state["step"], int), param)
