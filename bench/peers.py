"""What each peer has to do to give hostadam's result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from workloads import with_grads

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
        """DeepSpeedCPUAdam at its best: its kernel applies the clip factor and narrows to bf16."""
        torch._foreach_copy_(self.wide_grads, self.grads)
        scale = 1.0
        if self.max_norm is not None:
            norm = get_total_norm(self.wide_grads, foreach=True).item()
            scale = min(self.max_norm / (norm + 1e-6), 1.0)
        flat = {id(m): p.view(-1) for m, p in zip(self.masters, self.params, strict=True)}

        def target(master: Tensor, start: int, count: int) -> Tensor:
            return flat[id(master)][start : start + count]

        optimizer.step(grad_scale=scale, bf16_copy=(1 << 30, target, lambda *_: None))
