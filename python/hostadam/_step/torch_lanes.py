"""The two lanes in which torch updates a parameter, in place of our kernel."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from hostadam import _core, _options
from hostadam._state import entries, low_bits, schema
from hostadam._state.schema import State
from hostadam._torch import layouts, shards


class PlainLane(NamedTuple):
    """The update of an fp64, complex or quantized parameter, whose state stays on its device."""

    param: Tensor
    grad: Tensor
    options: _core.Options
    amsgrad: bool

    @staticmethod
    def check(param: Tensor) -> None:
        """Raises ValueError with the cause if torch would fail in the middle of the update."""
        for name, tensor in (("it", param), ("its gradient", param.grad)):
            part = shards.local(tensor)
            if not layouts.is_opaque(part) and (problem := layouts.unreadable(part)):
                raise ValueError(f"{name} {problem}")
        for name in ("shape", "dtype", "device"):
            if (theirs := getattr(param.grad, name)) != (ours := getattr(param, name)):
                raise ValueError(f"its gradient has {name} {theirs}, not {ours}")

    def update(self, state: State, grad_multiplier: float) -> None:
        grad = self.grad if grad_multiplier == 1.0 else self.grad * grad_multiplier
        _torchs_update(self.param, grad, state, self.options, self.amsgrad, fused=False)
        _count_step(state, self.param)


class FusedLane(NamedTuple):
    """The update of a parameter whose state is on its GPU, by torch's fused kernel and in fp32."""

    param: Tensor
    grad: Tensor
    options: _core.Options
    amsgrad: bool
    slice_elements: int

    def update(self, state: State, grad_multiplier: float) -> None:
        weight = shards.local(self.param)
        arrays = {key: shards.local_array(state[key]) for key in schema.KEYS if key in state}
        arrays.update(weight=weight, grad=layouts.restrided(self.grad, weight.stride()))
        # All of them have one layout, so equal offsets hold the same element.
        flat = [
            t.as_strided((t.numel(),), (1,)).split(self.slice_elements) for t in arrays.values()
        ]
        for parts in zip(*flat, strict=True):
            part = dict(zip(arrays, parts, strict=True), step=state["step"])
            master = low_bits.joined(part["weight"], part)
            grad = part["grad"].to(torch.float32, copy=grad_multiplier != 1.0)
            if grad_multiplier != 1.0:
                grad.mul_(grad_multiplier)
            _torchs_update(master, grad, part, self.options, self.amsgrad, fused=True)
            low_bits.split(master, part["weight"], part)
            del master, grad
        _count_step(state, self.param)


def _torchs_update(
    weight: Tensor, grad: Tensor, state: State, options: _core.Options, amsgrad: bool, fused: bool
) -> None:
    """Updates the weight and the moments, and leaves `step` as it is."""
    # After so many steps, both bias corrections are 1.
    steps = _options.number("step", state["step"]) if options.bias_correction else 1e30
    dtype, device = (torch.float32, weight.device) if fused else (torch.float64, "cpu")
    decay = options.weight_decay
    if fused and decay and options.decoupled_weight_decay:
        # CUDA's adam_math subtracts the decay, which would turn an infinite weight into NaN.
        weight.mul_(1 - options.lr * decay)
        decay = 0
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
        weight_decay=decay,
        eps=options.eps,
        maximize=options.maximize,
    )


def _count_step(state: State, param: Tensor) -> None:
    steps = _options.number("step", state["step"])
    state["step"] = entries.counter(steps + 1, isinstance(state["step"], int), param)
