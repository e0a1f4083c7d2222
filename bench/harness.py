"""Timing and reporting. Import it before torch: it gives the peers their best settings."""

import os

# Huge pages for torch's allocations, and DeepSpeed's CPU build even where there is a CUDA toolkit.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("DS_ACCELERATOR", "cpu")
# HOSTADAM_ISA=avx2 holds the peers to AVX2 as well: torch here, and DeepSpeed below.
if os.environ.get("HOSTADAM_ISA", "").lower() == "avx2":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

# DeepSpeed looks for ninja on PATH.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"

BUILD = Path(__file__).parents[1] / "build/native"
Timings = dict[str, list[float]]


def match_deepspeed_to_the_instruction_set() -> None:
    """DeepSpeed compiles for the widest set that the CPU has, and has no setting for another."""
    if os.environ.get("ATEN_CPU_CAPABILITY") != "avx2":
        return
    from deepspeed.ops.op_builder.cpu.builder import CPUOpBuilder
    from torch.utils.cpp_extension import get_default_build_root

    CPUOpBuilder.cpu_arch = lambda _: "-march=haswell"
    CPUOpBuilder.simd_width = lambda _: "-D__AVX256__"
    cache = os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()
    os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(cache, "avx2")


def environments() -> dict[str, dict[str, str]]:
    """For each instruction set to measure, the environment of a process in which all use it.

    They are the one that HOSTADAM_ISA names, or else the widest and AVX2.
    """
    from hostadam import _core

    names = [_core.Engine(1).isa]
    if names == ["avx512"] and not os.environ.get("HOSTADAM_ISA"):
        names.append("avx2")
    found = {name: {**os.environ, "HOSTADAM_ISA": name} for name in names}
    if "avx2" in found:
        found["avx2"]["ATEN_CPU_CAPABILITY"] = "avx2"
    return found


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    before: Callable[[str], object] = lambda _: None,
    after: Callable[[str], object] = lambda _: None,
) -> Timings:
    """Seconds per call. Each round runs all contenders, starting from a different one.

    `before(name)` and `after(name)` run around each call, off the clock.
    """
    names = list(contenders)
    timings: Timings = {name: [] for name in names}
    for number in range(-1, rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            before(name)
            # The previous contender's threads spin for a while before they sleep.
            time.sleep(0.02)
            start = time.perf_counter()
            contenders[name]()
            if number >= 0:
                timings[name].append(time.perf_counter() - start)
            after(name)
    return timings


def median_ratio(numerators: Iterable[float], denominators: Iterable[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def milliseconds(seconds: Iterable[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:.2f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [[*line, *[""] * (len(header) - len(line))] for line in (header, *rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def proc_bytes(field: str, file: str = "/proc/self/status") -> int:
    """A figure that Linux reports in kB, such as VmRSS."""
    lines = Path(file).read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
