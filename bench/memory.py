"""Host memory over 100 steps, and what an idle forked child adds to memory and to the step."""

import harness  # isort: skip

import contextlib
import ctypes
import functools
import mmap
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor

import hostadam
import peers
import workloads

STEPS = 100
FORKS = 15


def proportional_bytes(*pids: int) -> int:
    """Shared pages are divided among those who map them, so the sum counts each page once."""
    return sum(harness.proc_bytes("Pss_Anon", f"/proc/{pid}/smaps_rollup") for pid in pids)


def hide_from_fork(tensors: list[Tensor]) -> None:
    """With a GPU these are not in host memory, and their copy-on-write is no optimizer's doing."""
    for tensor in tensors:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = max(tensor.data_ptr() + tensor.nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTFORK)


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
    time.sleep(0.02)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(name: str, dtype: torch.dtype) -> list[str]:
    params = workloads.random_parameters(workloads.gpt2(), dtype)
    hide_from_fork([t for p in params for t in (p, p.grad) if t is not None])
    count = sum(p.numel() for p in params)
    make = peers.OPTIMIZERS.get(name, hostadam.AdamW)
    make(workloads.random_parameters([(1,)], torch.float32)).step()  # Loads what it loads lazily.

    me = os.getpid()
    empty = proportional_bytes(me)
    step: Callable[[], object]
    if name == "hostadam":
        step = make(params).step
    else:
        recipe = peers.Recipe(params, max_norm=None)
        step = functools.partial(recipe.step, make(recipe.masters))
    step()
    first = proportional_bytes(me) - empty
    for _ in range(STEPS - 1):
        step()
    last = proportional_bytes(me) - empty

    added, ratios = [], []
    for _ in range(FORKS if name == "hostadam" else 3):
        step()
        alone = seconds(step)
        with idle_child() as child:
            time.sleep(0.1)
            before = proportional_bytes(me, child)
            ratios.append(seconds(step) / alone)
            added.append((proportional_bytes(me, child) - before) / last)
    return [
        f"{name}, {dtype}",
        f"{first / count:.2f}",
        f"{(last - first) / 2**20:+.1f}",
        f"{statistics.median(added):.1%}",
        f"{statistics.median(ratios):.2f}x",
    ]


def main() -> None:
    runs = [("hostadam", torch.float32)]
    runs += [(name, torch.bfloat16) for name in ("hostadam", *peers.OPTIMIZERS)]
    rows = []
    for run in runs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            rows.append(fresh.submit(measure, *run).result())
    header = ["GPT-2", "bytes a parameter", f"MiB, step 1 to {STEPS}"]
    harness.print_table([*header, "memory a child adds", "step after a fork"], rows)


if __name__ == "__main__":
    main()
