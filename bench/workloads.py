"""What the benchmarks run on: real models' shapes, random parameters, and a one-rank job."""

import os
from itertools import pairwise
from typing import Any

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


def mixture_of_experts() -> Shapes:
    """64 small experts in each of 8 layers: 1,594 tensors, 226M parameters."""
    d = 512
    experts: Shapes = [(256, d), (256, d), (d, 256)]
    attention: Shapes = [(d,), *[(d, d)] * 4, (d,), (64, d)]
    return [(16000, d), *(attention + experts * 64) * 8, (16000, d)]


def convnet() -> Shapes:
    """50 convolutions with batch norms, as in a ResNet for CIFAR: 150 tensors, 0.8M parameters."""
    widths = [3, *[16] * 17, *[32] * 16, *[64] * 17]
    return [s for a, b in pairwise(widths) for s in ((b, a, 3, 3), (b,), (b,))]


def random_tensors(shapes: Shapes, dtype: torch.dtype, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.empty(s, dtype=dtype).uniform_(-0.05, 0.05, generator=generator) for s in shapes]


def with_grads(weights: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    for weight, grad in zip(weights, grads, strict=True):
        weight.requires_grad_().grad = grad
    return weights


def random_parameters(shapes: Shapes, dtype: torch.dtype) -> list[Tensor]:
    return with_grads(random_tensors(shapes, dtype, 0), random_tensors(shapes, dtype, 1))


def gpt2_model() -> Any:
    """The real architecture in bf16, with the same random weights every time and no dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config()).bfloat16().eval()


def loss_of(model: Any) -> Any:
    tokens = torch.arange(8)[None]
    return model(tokens, labels=tokens).loss


def join_a_job_of_one(backend: str) -> None:
    os.environ.update(LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def llama_layers(width: int, layers: int, vocabulary: int) -> list[Shapes]:
    """The embedding, each layer and the untied head, in the order of the forward."""
    hidden = width * 11 // 4
    layer: Shapes = [(width,), *[(width, width)] * 4, (width,)]
    layer += [(hidden, width), (hidden, width), (width, hidden)]
    return [[(vocabulary, width)], *[layer] * layers, [(width,), (vocabulary, width)]]
