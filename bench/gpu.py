"""Trains a 1B bf16 transformer with hostadam, all-on-GPU fused AdamW, ZeRO-Offload and torchao.

Each contender has a process of its own, so that its memory is its own, and they take turns.
"""

import harness  # isort: skip

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hostadam
import workloads

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from small_gpt import GPT, loss_of

BARE, OURS, ON_GPU, ZERO = "forward and backward", "hostadam", "fused AdamW on GPU", "ZeRO-Offload"
OVERLAPPED = "hostadam, overlap, bf16 state"
# It cannot clip, and its weights and state are bf16, so it has less to do than the others.
TORCHAO = "torchao offload, no clipping"
SETTINGS: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MAX_NORM = 1.0
ROUNDS, TIMED_PER_TURN = 3, 3
# Vocabulary, context, width, layers.
SIZES = {"cuda": (32768, 1024, 2048, 18), "cpu": (512, 32, 128, 2)}
# By estimate, 32k tokens a step take 50 GiB of activations.
BATCHES = {"cuda": 32, "cpu": 4}


class Iteration(NamedTuple):
    seconds: float
    step_seconds: float
    loss: float
    gpu_bytes: int
    host_bytes: int


def zero_offload(model: torch.nn.Module, device: str) -> Any:
    os.environ.update(DS_ACCELERATOR=device, DS_SKIP_CUDA_CHECK="1")
    import deepspeed

    workloads.join_a_job_of_one("nccl" if device == "cuda" else "gloo")
    config = {
        "train_batch_size": BATCHES[device],
        "bf16": {"enabled": True},
        "gradient_clipping": MAX_NORM,
        "optimizer": {"type": "AdamW", "params": SETTINGS},
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": device == "cuda",
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


class Trainer:
    """One per worker process."""

    current: "Trainer"

    def __init__(self, name: str, device: str, threads: int) -> None:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # DeepSpeed logs to standard output.
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.name, self.on_gpu = name, device == "cuda"
        vocabulary, context, *_ = SIZES[device]
        with torch.device(device):
            self.model = GPT(*SIZES[device]).bfloat16()
            self.batch = torch.randint(vocabulary, (BATCHES[device], context + 1))
        self.stepper: Any = None
        params = self.model.parameters()
        extras: dict[str, Any] = {"num_threads": threads, "max_grad_norm": MAX_NORM, **SETTINGS}
        if name == OURS:
            self.stepper = hostadam.AdamW(params, **extras)
        elif name == OVERLAPPED:
            self.stepper = hostadam.AdamW(params, state_dtype="bfloat16", **extras)
            self.stepper.overlap(self.model)
        elif name == TORCHAO:
            from torchao.optim import CPUOffloadOptimizer

            self.stepper = CPUOffloadOptimizer(params, offload_gradients=True, **SETTINGS)
        elif name == ON_GPU:
            self.stepper = torch.optim.AdamW(params, fused=True, **SETTINGS)
        elif name == ZERO:
            self.stepper = self.model = zero_offload(self.model, device)
        Trainer.current = self

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def iterate(self) -> Iteration:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = self.now()
        loss = loss_of(self.model, self.batch)
        (self.stepper.backward if self.name == ZERO else Tensor.backward)(loss)
        # Waiting for the GPU here would keep torchao from stepping during backward.
        step_start = time.perf_counter() if self.name == TORCHAO else self.now()
        if self.name == ON_GPU:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        if self.stepper is not None:
            self.stepper.step()
        self.model.zero_grad()
        end = self.now()
        gpu_bytes = torch.cuda.max_memory_allocated() if self.on_gpu else 0
        host_bytes = harness.proc_bytes("VmRSS")
        return Iteration(end - start, end - step_start, loss.item(), gpu_bytes, host_bytes)


def take_turn() -> list[Iteration]:
    """The first iteration refills the allocator's cache, which is emptied for the others' turns.
    With overlap, each iteration pays for the update that the one before it queued."""
    iterations = [Trainer.current.iterate() for _ in range(1 + TIMED_PER_TURN)]
    if Trainer.current.name == OVERLAPPED:
        Trainer.current.stepper.synchronize()
    torch.cuda.empty_cache()
    return iterations[1:]


def link_floor_seconds() -> float:
    """The time to download every weight and gradient at the best rate of a pinned copy."""
    on_gpu = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    pinned = torch.empty_like(on_gpu, device="cpu", pin_memory=True)
    best = min(harness.interleave({"copy": lambda: pinned.copy_(on_gpu)}, rounds=5)["copy"])
    return best / on_gpu.nbytes * 2 * sum(p.nbytes for p in Trainer.current.model.parameters())


def measure(device: str, threads: int) -> list[list[str]]:
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                ProcessPoolExecutor(1, spawn, Trainer, (name, device, threads))
            )
            for name in (BARE, ON_GPU, OURS, OVERLAPPED, ZERO, *[TORCHAO] * (device == "cuda"))
        }
        # They start together, but the GPU has room for one's activations at a time.
        for started in [worker.submit(os.getpid) for worker in workers.values()]:
            started.result()
        for worker in workers.values():
            worker.submit(take_turn).result()
        runs: dict[str, list[Iteration]] = {name: [] for name in workers}
        for _ in range(ROUNDS):
            for name, worker in workers.items():
                runs[name] += worker.submit(take_turn).result()
        floor = workers[BARE].submit(link_floor_seconds).result() if device == "cuda" else math.nan

    # These keep fp32 weights, so they must have learnt the same amount.
    learnt = {name: runs[BARE][0].loss - runs[name][0].loss for name in (OURS, OVERLAPPED, ZERO)}
    if not all(x > 0 and math.isclose(x, learnt[ZERO], rel_tol=0.1) for x in learnt.values()):
        raise AssertionError(f"the loss fell by different amounts: {learnt}")

    def seconds(name: str) -> list[float]:
        return [iteration.seconds for iteration in runs[name]]

    def beyond_bare(name: str) -> list[float]:
        return [a - b for a, b in zip(seconds(name), seconds(BARE), strict=True)]

    rows = [
        [
            name,
            f"loss {run[-1].loss:.3f}",
            harness.milliseconds(i.step_seconds for i in run),
            harness.milliseconds(i.seconds for i in run),
            f"{harness.median_ratio(seconds(name), seconds(ON_GPU)):.2f}",
            f"{statistics.median(beyond_bare(name)) / statistics.median(beyond_bare(ZERO)):.2f}",
            f"{max(i.gpu_bytes for i in run) / 2**30:.2f}",
            f"{max(i.host_bytes for i in run) / 2**30:.2f}",
        ]
        for name, run in runs.items()
    ]
    title = torch.cuda.get_device_name() if device == "cuda" else "REHEARSAL: a toy on the CPU"
    times = ["step ms", "iteration ms", "/ on GPU", "beyond bare / ZeRO's"]
    header = [f"{title}, {threads} threads", "result", *times, "peak GPU GiB", "host GiB"]
    return [header, *rows, ["link-bound floor", "", harness.milliseconds([floor])]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a toy model on the CPU")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse runs without one")
    table = measure("cpu" if args.rehearse else "cuda", args.threads)
    harness.print_table(table[0], table[1:])
    if args.json:
        args.json.write_text(json.dumps(table))


if __name__ == "__main__":
    main()
