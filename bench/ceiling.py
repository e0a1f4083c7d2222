"""The bandwidth ceiling: the best in-place read-and-write stream that this machine gives."""

import ctypes
import functools
import itertools
import math
import statistics
from pathlib import Path

from harness import interleave
from hostadam import _core

_PROBE = ctypes.CDLL(str(Path(__file__).parents[1] / "build/native/bench/libbandwidth_probe.so"))
# A longer stream passes over this buffer several times. It is far larger than any cache.
_MOST_BUFFER_BYTES = 2 << 30
_STREAMS = (1, 2, 4, 8)
_PREFETCH_FLOATS = (0, 256, 512, 1024)


class Ceiling:
    """Calling it moves `traffic_bytes`, half read and half written, on huge pages."""

    def __init__(self, traffic_bytes: int, threads: int) -> None:
        self._threads = threads
        self._passes = math.ceil(traffic_bytes / 2 / _MOST_BUFFER_BYTES)
        unit = 16 * threads * max(_STREAMS)
        self._count = traffic_bytes // 8 // self._passes // unit * unit
        (block,) = _core.allocate_blocks([4 * (self._count + max(_PREFETCH_FLOATS))])
        self._floats = (ctypes.c_float * self._count).from_buffer(block)

        shapes = {str(shape): shape for shape in itertools.product(_STREAMS, _PREFETCH_FLOATS)}
        trials = {name: functools.partial(self._pass, *shape) for name, shape in shapes.items()}
        timings = interleave(trials, rounds=3)
        self._shape = shapes[min(timings, key=lambda name: statistics.median(timings[name]))]
        if not self._floats[0] == self._floats[-1] == 4 * len(shapes):
            raise AssertionError("the bandwidth probe did not reach the whole buffer")

    def _pass(self, streams: int, ahead: int) -> None:
        size = ctypes.c_size_t
        _PROBE.add_one(self._floats, size(self._count), self._threads, size(streams), size(ahead))

    def __call__(self) -> None:
        for _ in range(self._passes):
            self._pass(*self._shape)
