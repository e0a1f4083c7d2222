"""What torch's allocator says about one GPU. Nothing here resets a statistic of the program's."""

from typing import NamedTuple

import torch

# The allocator takes memory from the driver in segments of at least these sizes.
_SMALL_SEGMENT_BYTES, _LARGE_SEGMENT_BYTES = 2 << 20, 20 << 20


class Reading(NamedTuple):
    """The allocator's counts of bytes at one moment."""

    allocated: int
    peak: int
    reserved: int
    ever_reserved: int
    # These free parts of segments that are in use cannot be joined to serve a large tensor.
    fragments: int
    segment_bytes: int

    def most_since(self, earlier: "Reading") -> int:
        """Returns a bound on what has been allocated at any time between the two readings.

        The peak may be from before then. What has been reserved is a bound too, since the allocator
        keeps what it has once needed.
        """
        reserved = max(earlier.reserved + self.ever_reserved - earlier.ever_reserved, self.reserved)
        was_reset = self.peak < earlier.peak
        return reserved if was_reset else min(self.peak, reserved)


def has_statistics() -> bool:
    return torch.version.hip is None and torch.cuda.get_allocator_backend() != "pluggable"


def read(gpu: int) -> Reading:
    stats = torch.cuda.memory_stats_as_nested_dict(gpu)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    has_large = stats["reserved_bytes"]["large_pool"]["current"] > 0
    return Reading(
        allocated["current"],
        allocated["peak"],
        reserved["current"],
        reserved["allocated"],
        stats["inactive_split_bytes"]["all"]["current"],
        _LARGE_SEGMENT_BYTES if has_large else _SMALL_SEGMENT_BYTES,
    )


def limit(gpu: int) -> int:
    """Returns the size of the card, or the share of it that the program has allowed itself."""
    total = torch.cuda.get_device_properties(gpu).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(gpu))


def capacity(gpu: int, now: Reading) -> int:
    """Returns the most that the allocator could hold beside CUDA itself and other processes."""
    return min(limit(gpu), now.reserved + int(torch.cuda.mem_get_info(gpu)[0]))
