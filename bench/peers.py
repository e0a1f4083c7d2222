"""What each peer has to do to give hostadam's result."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder.cpu.reflow_cpu_adam import ReflowCPUAdamBuilder
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

import harness
from workloads import with_grads

harness.match_deepspeed_to_the_instruction_set()

SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "torch fused": functools.partial(torch.optim.AdamW, fused=True, **SETTINGS),
    "DeepSpeedCPUAdam": functools.partial(DeepSpeedCPUAdam, **SETTINGS),
}


class Recipe:
    """Widen the gradients, step fp32 masters, narrow the weights; fp32 weights just step."""

    def __init__(self, params: list[Tensor], max_norm: float | None) -> None:
        self.params = params
        self.max_norm = max_norm
        self.grads = [p.grad for p in params if p.grad is not None]
        self.masters, self.wide_grads = params, self.grads
        if params[0].dtype != torch.float32:
            self.wide_grads = [torch.empty_like(g, dtype=torch.float32) for g in self.grads]
            self.masters = with_grads([p.detach().float() for p in params], self.wide_grads)

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.masters is not self.params:
            torch._foreach_copy_(self.wide_grads, self.grads)
        if self.max_norm is not None:
            clip_grad_norm_(self.masters, self.max_norm, foreach=True)
        optimizer.step()
        if self.masters is not self.params:
            torch._foreach_copy_(self.params, self.masters)

    @torch.no_grad()
    def folded_step(self, optimizer: Any) -> None:
        """DeepSpeedCPUAdam at its best: its kernel applies the clip factor and narrows to bf16.

        Its AVX2 kernel cannot narrow, which then stays a pass of its own.
        """
        torch._foreach_copy_(self.wide_grads, self.grads)
        scale = 1.0
        if self.max_norm is not None:
            norm = get_total_norm(self.wide_grads, foreach=True).item()
            scale = min(self.max_norm / (norm + 1e-6), 1.0)
        if not optimizer.copy_supported():
            optimizer.step(grad_scale=scale)
            torch._foreach_copy_(self.params, self.masters)
            return
        flat = {id(m): p.view(-1) for m, p in zip(self.masters, self.params, strict=True)}

        def target(master: Tensor, start: int, count: int) -> Tensor:
            return flat[id(master)][start : start + count]

        optimizer.step(grad_scale=scale, bf16_copy=(1 << 30, target, lambda *_: None))


class Reflow:
    """The two kernels of DeepSpeed's Reflow, which read bf16 gradients as they are.

    The first pass writes only the new bf16 weights. The second repeats the arithmetic and writes
    the masters and the moments; Reflow runs it behind the next forward.
    """

    _ids = itertools.count()

    @staticmethod
    def is_available() -> bool:
        return bool(ReflowCPUAdamBuilder().is_compatible())

    def __init__(self, recipe: Recipe, moments: list[dict[str, Tensor]]) -> None:
        self._kernels = ReflowCPUAdamBuilder().load()
        self._id, self._steps = next(self._ids), 0
        self._settings = SETTINGS["lr"], 0.9, 0.999, 1e-8, SETTINGS["weight_decay"], True
        self._kernels.reflow_create_adam(self._id, *self._settings, False, torch.get_num_threads())
        self._weights = [param.detach() for param in recipe.params]
        self._arrays = [
            (master.detach(), grad, state["exp_avg"], state["exp_avg_sq"])
            for master, grad, state in zip(recipe.masters, recipe.grads, moments, strict=True)
        ]

    def first_pass(self) -> None:
        scalars = self._id, self._steps + 1, *self._settings
        for arrays, weight in zip(self._arrays, self._weights, strict=True):
            self._kernels.reflow_adam_update_params_halfgrad(*scalars, *arrays, weight, 1.0)

    def step(self) -> None:
        self.first_pass()
        self._steps += 1
        scalars = self._id, self._steps, *self._settings
        for arrays in self._arrays:
            self._kernels.reflow_adam_update_state_halfgrad(*scalars, *arrays, 1.0)
