"""The training loops that bench/gpu.py compares. Each runs in a process of its own."""

import harness  # isort: skip

import functools
import gc
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hostadam
import workloads

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from small_gpt import GPT, loss_of

BARE, ON_GPU = "forward and backward", "fused AdamW on GPU"
OURS, OVERLAPPED = "hostadam", "hostadam, overlap"
ZERO, REFLOW, PAGED = "ZeRO-Offload", "DeepSpeed Reflow", "bitsandbytes PagedAdamW8bit"
# It cannot clip, and its weights and state are bf16, so it has less to do than the others.
TORCHAO = "torchao offload, no clipping"
SETTINGS: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MAX_NORM = 1.0
MOST_SEQUENCES = 32


class Held(NamedTuple):
    """The bytes a parameter that a contender keeps between its turns."""

    gpu: int
    host: int


CONTENDERS = {
    BARE: Held(2, 0),
    ON_GPU: Held(6, 0),
    OURS: Held(2, 10),
    OVERLAPPED: Held(2, 12),
    ZERO: Held(2, 18),
    REFLOW: Held(4, 16),
    PAGED: Held(4, 0),
    TORCHAO: Held(2, 8),
}


class Size(NamedTuple):
    vocabulary: int
    context: int
    width: int
    layers: int

    @property
    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(param.numel() for param in GPT(*self).parameters())


class Iteration(NamedTuple):
    seconds: float
    step_seconds: float
    loss: float
    gpu_bytes: int
    # The part of `gpu_bytes` that the contender gives back after its turn.
    transient_gpu_bytes: int
    host_bytes: int


def deepspeed_engine(model: torch.nn.Module, bucket_elements: int, zero: dict[str, Any]) -> Any:
    os.environ.update(DS_ACCELERATOR="cuda", DS_SKIP_CUDA_CHECK="1")
    import deepspeed

    workloads.join_a_job_of_one("nccl")
    config = {
        "train_batch_size": MOST_SEQUENCES,
        "bf16": {"enabled": True},
        "gradient_clipping": MAX_NORM,
        "optimizer": {"type": "AdamW", "params": SETTINGS},
        "zero_optimization": {
            "overlap_comm": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
            "reduce_bucket_size": bucket_elements,
            **zero,
        },
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def make_stepper(name: str, model: torch.nn.Module, size: Size, threads: int) -> Any:
    params = model.parameters()
    # A bucket holds about one layer. The default of 1 GB would not overlap on a small model.
    bucket_elements = size.parameters // size.layers
    if name == OURS:
        return hostadam.AdamW(params, num_threads=threads, max_grad_norm=MAX_NORM, **SETTINGS)
    if name == OVERLAPPED:
        return hostadam.AdamW(params, num_threads=threads, overlap=True, **SETTINGS)
    if name == ON_GPU:
        return torch.optim.AdamW(params, fused=True, **SETTINGS)
    if name == ZERO:
        return deepspeed_engine(model, bucket_elements, {"stage": 2})
    if name == REFLOW:
        return deepspeed_engine(model, bucket_elements, {"stage": 3, "reflow": {}})
    if name == PAGED:
        from bitsandbytes.optim import PagedAdamW8bit

        return PagedAdamW8bit(params, **SETTINGS)
    if name == TORCHAO:
        from torchao.optim import CPUOffloadOptimizer

        return CPUOffloadOptimizer(params, offload_gradients=True, **SETTINGS)
    return None


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class Loop:
    def __init__(self, name: str, size: Size, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.name = name
        with torch.device("cuda"):
            # All contenders start at once, and the GPU has no room for their fp32 models.
            torch.set_default_dtype(torch.bfloat16)
            self.model: Any = GPT(*size)
            torch.set_default_dtype(torch.float32)
            self.tokens = torch.randint(size.vocabulary, (MOST_SEQUENCES, size.context + 1))
        self.stepper = make_stepper(name, self.model, size, threads)
        self.backward: Any = Tensor.backward
        if name in (ZERO, REFLOW):
            self.model, self.backward = self.stepper, self.stepper.backward
        self.release_gpu_memory()

    def iterate(self, sequences: int) -> Iteration:
        torch.cuda.reset_peak_memory_stats()
        idle_bytes, start = torch.cuda.memory_allocated(), now()
        loss = loss_of(self.model, self.tokens[:sequences])
        self.backward(loss)
        # Waiting for the GPU here would keep torchao from stepping during backward.
        step_start = time.perf_counter() if self.name == TORCHAO else now()
        if self.name in (ON_GPU, OVERLAPPED, PAGED):
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        if self.stepper is not None:
            self.stepper.step()
        self.model.zero_grad()
        end, peak_bytes = now(), torch.cuda.max_memory_allocated()
        memory = peak_bytes, peak_bytes - idle_bytes, harness.proc_bytes("VmRSS")
        return Iteration(end - start, end - step_start, loss.item(), *memory)

    def release_gpu_memory(self) -> None:
        if self.name == OVERLAPPED:
            self.stepper.synchronize()
        gc.collect()
        torch.cuda.empty_cache()


_loop: Loop


def start(name: str, size: Size, threads: int) -> None:
    global _loop
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # DeepSpeed logs to standard output.
    _loop = Loop(name, size, threads)


def take_turn(sequences: int, timed: int) -> list[Iteration]:
    """An untimed iteration first refills the allocator's cache, which is emptied after each turn.
    With overlap, each iteration pays for the update that the one before it queued."""
    iterations = [_loop.iterate(sequences) for _ in range(1 + timed)]
    _loop.release_gpu_memory()
    return iterations[1:]


def activation_bytes() -> int:
    """The peak memory of a sequence, which comes at the start of its backward."""
    torch.cuda.reset_peak_memory_stats()
    idle_bytes = torch.cuda.memory_allocated()
    loss = loss_of(_loop.model, _loop.tokens[:1])
    torch.autograd.grad(loss, _loop.model.head[0].bias)
    peak_bytes = torch.cuda.max_memory_allocated()
    del loss
    _loop.release_gpu_memory()
    return peak_bytes - idle_bytes


def link_floor_seconds(parameters: int) -> float:
    """The time to download every bf16 weight and gradient at the best rate of a pinned copy."""
    on_gpu = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    pinned = torch.empty_like(on_gpu, device="cpu", pin_memory=True)
    best = min(
        harness.interleave({"copy": functools.partial(pinned.copy_, on_gpu)}, rounds=5)["copy"]
    )
    seconds = best / on_gpu.nbytes * 4 * parameters
    del on_gpu
    _loop.release_gpu_memory()
    return seconds
