"""Host memory over 100 steps, and what an idle forked child adds to memory and to the step."""

import harness  # isort: skip

import contextlib
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

import hostadam
import peers
import workloads
from hostadam import _core

STEPS = 100
FORKS = 31


def proportional_bytes(*pids: int) -> int:
    """Shared pages are divided among those who map them, so the sum counts each page once."""
    return sum(harness.proc_bytes("Pss_Anon", f"/proc/{pid}/smaps_rollup") for pid in pids)


def hidden_from_fork(tensors: list[Tensor]) -> list[Tensor]:
    """With a GPU these are not in host memory, and their copy-on-write is no optimizer's doing."""
    blocks = _core.allocate_blocks([t.nbytes for t in tensors])
    pairs = zip(blocks, tensors, strict=True)
    return [torch.frombuffer(b, dtype=t.dtype).view_as(t).copy_(t).detach() for b, t in pairs]


@contextlib.contextmanager
def idle_child() -> Iterator[int]:
    readable, writable = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(readable, 1)
        os._exit(0)
    yield pid
    os.write(writable, b"x")
    os.waitpid(pid, 0)
    os.close(readable)
    os.close(writable)


def seconds(step: Callable[[], object]) -> float:
    time.sleep(0.05)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(name: str, dtype: torch.dtype, state_dtype: str = "float32") -> list[str]:
    weights, grads = (workloads.random_tensors(workloads.gpt2(), dtype, seed) for seed in (0, 1))
    params = workloads.with_grads(hidden_from_fork(weights), hidden_from_fork(grads))
    count = sum(p.numel() for p in params)
    make = peers.OPTIMIZERS.get(name, hostadam.AdamW)
    make(workloads.random_parameters([(1,)], torch.float32)).step()  # Loads what it loads lazily.

    me = os.getpid()
    empty = proportional_bytes(me)
    step: Callable[[], object]
    if name == "hostadam":
        step = hostadam.AdamW(params, state_dtype=state_dtype).step
    else:
        recipe = peers.Recipe(params, max_norm=None)
        step = functools.partial(recipe.step, make(recipe.masters))
    step()
    first = proportional_bytes(me) - empty
    for _ in range(STEPS - 1):
        step()
    last = proportional_bytes(me) - empty

    added, ratios, later = [], [], []
    for _ in range(FORKS if name == "hostadam" else 3):
        step()
        alone = seconds(step)
        with idle_child() as child:
            before = proportional_bytes(me, child)
            ratios.append(seconds(step) / alone)
            later.append(seconds(step) / alone)
            added.append((proportional_bytes(me, child) - before) / last)
    return [
        f"{name}, {dtype}, {state_dtype} state",
        f"{first / count:.2f}",
        f"{(last - first) / 2**20:+.1f}",
        f"{statistics.median(added):.1%}",
        f"{statistics.median(ratios):.2f}x",
        f"{statistics.median(later):.2f}x",
    ]


def main() -> None:
    runs: list[tuple[Any, ...]] = [("hostadam", torch.float32)]
    runs += [("hostadam", torch.bfloat16, name) for name in ("bfloat16", "int8")]
    runs += [(name, torch.bfloat16) for name in ("hostadam", *peers.OPTIMIZERS)]
    rows = []
    for run in runs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            rows.append(fresh.submit(measure, *run).result())
    header = ["GPT-2", "bytes a parameter", f"MiB, step 1 to {STEPS}"]
    harness.print_table([*header, "memory a child adds", "first step after", "second"], rows)


if __name__ == "__main__":
    main()
