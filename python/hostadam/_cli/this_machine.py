"""Finds the memory of this machine, and measures its rates in about a second."""

import math
import time
from collections.abc import Callable

import torch

from hostadam._host import cores, memory, system

# These are larger than the caches of nearly all CPUs and GPUs.
_RAM_BYTES, _RAM_BYTES_A_THREAD, _GPU_BYTES = 256 << 20, 16 << 20, 256 << 20
_LINK_BYTES = 32 << 20
_SIDES = (256, 512, 1024, 2048, 4096)
_SECONDS_FOR_A_RATE = 0.1
# The next product would take eight times as long.
_SECONDS_FOR_A_PRODUCT = 0.005


def free_ram(ranks: int = 1) -> memory.Room:
    """The tightest limit. Swap does not count, since each step reads and writes all the state."""
    in_ram = system.fields("/proc/meminfo").get("MemAvailable", 1 << 62)
    rooms = [
        room._replace(free_bytes=min(room.free_bytes * (1 if room.is_shared else ranks), in_ram))
        for room in memory.rooms()
    ]
    if not rooms:
        raise ValueError("cannot find the free memory, because /proc/meminfo does not give it")
    return min(rooms, key=lambda room: room.free_bytes)


def gpu_memory() -> int | None:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None


def is_unified() -> bool:
    """Whether the GPU's memory is the host's, as on a DGX Spark or a Jetson."""
    return torch.cuda.is_available() and bool(torch.cuda.get_device_properties(0).is_integrated)


def _seconds(work: Callable[[], object], budget: float = _SECONDS_FOR_A_RATE) -> float:
    """Returns the shortest of at least two runs, of which the first may load a library."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < budget:
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _ones(nbytes: int, free_bytes: int, device: str) -> torch.Tensor:
    return torch.ones(min(nbytes, free_bytes // 4) // 4 + 1, device=device)


def _host_bandwidth() -> float:
    # A launcher's OMP_NUM_THREADS does not hold the update back, so it must not hold this back.
    threads = torch.get_num_threads()
    torch.set_num_threads(cores.share().threads)
    try:
        nbytes = max(_RAM_BYTES, _RAM_BYTES_A_THREAD * torch.get_num_threads())
        values = _ones(nbytes, free_ram().free_bytes, "cpu")
        return 2 * values.nbytes / _seconds(values.neg_)
    finally:
        torch.set_num_threads(threads)


def _gpu_bandwidth() -> float:
    values = _ones(_GPU_BYTES, torch.cuda.mem_get_info()[0], "cuda")
    return 2 * values.nbytes / _seconds(values.neg_)


def _link_bandwidth() -> float:
    values = _ones(_LINK_BYTES, torch.cuda.mem_get_info()[0], "cuda")
    pinned = torch.empty(values.shape, pin_memory=True)
    return values.nbytes / _seconds(lambda: pinned.copy_(values, non_blocking=True))


def _gpu_flops() -> float:
    """Takes the largest product that is still quick, in a 16-bit dtype that the GPU has."""
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    largest = math.isqrt(torch.cuda.mem_get_info()[0] // 16)
    for side in _SIDES:
        square = torch.randn(side, side, dtype=dtype, device="cuda")
        seconds = _seconds(lambda: square @ square, _SECONDS_FOR_A_RATE / len(_SIDES))  # noqa: B023
        if seconds > _SECONDS_FOR_A_PRODUCT or 2 * side > largest:
            break
    return 2 * side**3 / seconds


# Each measures the field of `Machine` that has its name, and needs a GPU.
RATES: dict[str, Callable[[], float]] = {
    "host_bandwidth": _host_bandwidth,
    "link_bandwidth": _link_bandwidth,
    "gpu_bandwidth": _gpu_bandwidth,
    "gpu_flops": _gpu_flops,
}
