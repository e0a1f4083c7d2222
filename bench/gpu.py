"""Trains a bf16 transformer on the GPU with hostadam and with what users would pick instead.

Each contender has a process of its own, so that its memory is its own, and they take turns. The
model and the batch are the largest that fit the machine, up to 1B parameters and 32k tokens.
"""

import harness  # isort: skip

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import gpu_contenders as contenders
from gpu_contenders import BARE, CONTENDERS, ON_GPU, OURS, OVERLAPPED, ZERO, Iteration, Size

ROUNDS, TIMED_PER_TURN = 3, 2
SIZES = [
    Size(16384, 1024, width, layers)
    for width, layers in ((2048, 18), (1536, 16), (1024, 16), (768, 12), (512, 8))
]
TOY = Size(512, 16, 128, 2)
# What each contender's process is assumed to take for CUDA's context and for Python and torch.
PROCESS_GPU_BYTES, PROCESS_HOST_BYTES = 600 << 20, 1500 << 20
# Starting includes the compilation of DeepSpeed's optimizers.
START_SECONDS, TURN_SECONDS = 600, 60


def largest_model(gpu_bytes: int, host_bytes: int) -> Size:
    """A quarter of the GPU stays free for the contender whose turn it is."""
    for size in SIZES:
        count, held = size.parameters, CONTENDERS.values()
        on_gpu = sum(count * each.gpu + PROCESS_GPU_BYTES for each in held)
        on_host = sum(count * each.host + PROCESS_HOST_BYTES for each in held)
        if on_gpu <= 0.75 * gpu_bytes and on_host <= 0.85 * host_bytes:
            return size
    raise MemoryError(
        f"the benchmark needs a GPU of 12 GB and 20 GB of RAM, but {gpu_bytes / 1e9:.1f} GB and "
        f"{host_bytes / 1e9:.1f} GB are free"
    )


class Contender:
    """A worker process. Its first exception, crash or hang ends it, and the others go on."""

    def __init__(self, name: str, size: Size, threads: int) -> None:
        self.failure: str | None = None
        self.iterations: list[Iteration] = []
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)
        self._started = self._pool.submit(contenders.start, name, size, threads)

    def await_start(self) -> None:
        self._result(self._started, START_SECONDS)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns None after a failure."""
        if self.failure is not None:
            return None
        return self._result(self._pool.submit(function, *arguments), TURN_SECONDS)

    def _result(self, future: Future[Any], seconds: float) -> Any:
        try:
            return future.result(seconds)
        except Exception as error:
            traceback.print_exc()
            self.failure = f"FAILED: {type(error).__name__}: {error}".splitlines()[0][:80]
            self.end()
            return None

    def end(self) -> None:
        """Kills the process, which frees its GPU memory even if it hangs."""
        if self._pid.exception() is None:
            for child in multiprocessing.active_children():
                if child.pid == self._pid.result():
                    child.kill()
        self._pool.shutdown()


def largest_batch(everyone: dict[str, Contender]) -> int:
    """Measures what the contenders need for one sequence, and what each further one adds."""
    turns = [each.call(contenders.take_turn, 1, 1) for each in everyone.values()]
    for_each_more = everyone[BARE].call(contenders.activation_bytes)
    if for_each_more is None:
        return 1
    for_one = max(turn[0].transient_gpu_bytes for turn in turns if turn)
    room = int(0.9 * torch.cuda.mem_get_info()[0]) - for_one
    return max(min(1 + room // int(for_each_more), contenders.MOST_SEQUENCES), 1)


def check_learning(everyone: dict[str, Contender]) -> None:
    """hostadam and ZeRO-Offload keep fp32 weights, so their loss must fall by the same amount."""
    losses = {name: each.iterations[0].loss for name, each in everyone.items() if each.iterations}
    fallen = {name: losses[BARE] - loss for name, loss in losses.items() if BARE in losses}
    for name in fallen.keys() & {OURS, OVERLAPPED}:
        expected = fallen.get(ZERO, fallen[name])
        if not (fallen[name] > 0 and math.isclose(fallen[name], expected, rel_tol=0.1)):
            everyone[name].failure = f"FAILED: the loss fell by {fallen[name]:.4f}"


def row(name: str, everyone: dict[str, Contender]) -> list[str]:
    def seconds(of: str) -> list[float]:
        return [i.seconds for i in everyone[of].iterations] if not everyone[of].failure else []

    def beyond_bare(of: str) -> float:
        return statistics.median(a - b for a, b in zip(seconds(of), seconds(BARE), strict=True))

    if failure := everyone[name].failure:
        return [name, failure]
    run = everyone[name].iterations
    return [
        name,
        f"loss {run[-1].loss:.3f}",
        harness.milliseconds(i.step_seconds for i in run),
        harness.milliseconds(seconds(name)),
        f"{harness.median_ratio(seconds(name), seconds(ON_GPU)):.2f}" if seconds(ON_GPU) else "",
        f"{beyond_bare(name) / beyond_bare(ZERO):.2f}" if seconds(ZERO) and seconds(BARE) else "",
        f"{max(i.gpu_bytes for i in run) / 2**30:.2f}",
        f"{max(i.host_bytes for i in run) / 2**30:.2f}",
    ]


def measure(everyone: dict[str, Contender], size: Size, title: str, file: Path | None) -> None:
    for each in everyone.values():
        each.await_start()
    floor = everyone[BARE].call(contenders.link_floor_seconds, size.parameters)
    sequences = largest_batch(everyone)
    title += f", {size.parameters / 1e6:.0f}M, {sequences * size.context} tokens"
    times = ["step ms", "iteration ms", "/ on GPU", "beyond bare / ZeRO's"]
    header = [title, "result", *times, "peak GPU GiB", "host GiB"]
    for _ in range(ROUNDS):
        for each in everyone.values():
            each.iterations += each.call(contenders.take_turn, sequences, TIMED_PER_TURN) or []
        check_learning(everyone)
        rows = [row(name, everyone) for name in everyone]
        rows.append(["link-bound floor", "", harness.milliseconds([floor or math.nan])])
        # It is written after each round, so that a time limit cannot lose it.
        if file:
            file.write_text(json.dumps([header, *rows]))
    harness.print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model, for the simulated GPU")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; without one, use scripts/simulate and --toy")
    free = torch.cuda.mem_get_info()[0], harness.proc_bytes("MemAvailable", "/proc/meminfo")
    size = TOY if args.toy else largest_model(*free)

    everyone = {name: Contender(name, size, args.threads) for name in CONTENDERS}
    try:
        measure(
            everyone, size, f"{torch.cuda.get_device_name()}, {args.threads} threads", args.json
        )
    finally:
        for each in everyone.values():
            each.end()
    sys.exit(any(everyone[name].failure for name in (BARE, OURS, OVERLAPPED)))


if __name__ == "__main__":
    main()
