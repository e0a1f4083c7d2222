"""Times the host's part of adding a micro-batch's bf16 gradients, beside the bandwidth ceiling.

The gradients are read from host memory here. From a GPU they would be read from the pinned ring.
"""

import harness  # isort: skip

import functools
import statistics
import subprocess
import sys

import torch
from torch import Tensor

import step
import workloads
from hostadam import _core

CASES = {
    "float32 sum": (torch.float32, False),
    "float32 sum, with the norm": (torch.float32, True),
    "bfloat16 sum": (torch.bfloat16, False),
    "bfloat16 sum, with the norm": (torch.bfloat16, True),
}


def shares() -> list[str]:
    engine = _core.Engine(0)
    background = _core.Background(engine, Tensor, print)
    grads = workloads.random_tensors(workloads.gpt2() * 2, torch.bfloat16, 0)
    buffers = {
        dtype: [_core.GradientBuffer(torch.zeros_like(grad, dtype=dtype)) for grad in grads]
        for dtype in (torch.float32, torch.bfloat16)
    }

    def add(dtype: torch.dtype, takes_sum: bool) -> None:
        for grad, buffer in zip(grads, buffers[dtype], strict=True):
            background.offload(grad, buffer, takes_sum, 1)
        background.await_all()

    measure = step.ceiling(engine.num_threads)
    ceilings: dict[str, list[float]] = {name: [] for name in CASES}
    contenders = {name: functools.partial(add, *case) for name, case in CASES.items()}
    timings = harness.interleave(contenders, 7, lambda name: ceilings[name].append(measure()))
    count = sum(grad.numel() for grad in grads)
    found = []
    for name, (dtype, _) in CASES.items():
        rates = (count * (2 + 2 * dtype.itemsize) / seconds for seconds in timings[name])
        found.append(f"{harness.median_ratio(rates, ceilings[name][1:]):.0%}")
    return [*found, f"{statistics.median(ceilings[name]) / 1e9:.0f}"]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*shares())
    else:
        rows = [
            [
                isa,
                *subprocess.check_output(
                    [sys.executable, __file__, isa], env=env, text=True
                ).split(),
            ]
            for isa, env in harness.environments().items()
        ]
        harness.print_table(["share of the ceiling", *CASES, "ceiling GB/s"], rows)
