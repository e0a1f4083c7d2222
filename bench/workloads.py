"""Tensor shapes of real models, and random parameters with those shapes."""

import torch
from torch import Tensor

Shapes = list[tuple[int, ...]]


def gpt2() -> Shapes:
    """148 tensors, 124M parameters."""
    d = 768
    norm: Shapes = [(d,), (d,)]
    attention: Shapes = [(d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp: Shapes = [(d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    return [(50257, d), (1024, d), *(norm + attention + norm + mlp) * 12, *norm]


def lora() -> Shapes:
    """Rank 8 on seven projections of 32 layers."""
    pair: Shapes = [(8, 4096), (4096, 8)]
    return pair * 7 * 32


def random_tensors(shapes: Shapes, dtype: torch.dtype, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.empty(s, dtype=dtype).uniform_(-0.05, 0.05, generator=generator) for s in shapes]


def with_grads(weights: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    for weight, grad in zip(weights, grads, strict=True):
        weight.requires_grad_().grad = grad
    return weights


def random_parameters(shapes: Shapes, dtype: torch.dtype) -> list[Tensor]:
    return with_grads(random_tensors(shapes, dtype, 0), random_tensors(shapes, dtype, 1))
