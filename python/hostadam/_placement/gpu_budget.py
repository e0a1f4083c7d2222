"""What counts against `gpu_state_bytes`."""

from collections.abc import Iterable

# The update has an fp32 weight, an fp32 gradient and a few narrower temporaries for each element.
_TEMPORARY_BYTES_PER_ELEMENT = 12
_SMALL_BLOCK_BYTES = 1 << 20


def allocated_bytes(sizes: Iterable[int]) -> int:
    """Returns the most that torch's caching allocator counts for tensors of these sizes.

    It rounds to 512 bytes, and does not split a remainder of up to 1 MiB off a large block.
    """
    return sum(-(-n // 512) * 512 + _SMALL_BLOCK_BYTES * (n > _SMALL_BLOCK_BYTES) for n in sizes)


def slice_elements(budget: int) -> int:
    """A tensor is updated in slices of this length, whose temporaries take 3% of the budget."""
    return min(max(budget // 400, 1 << 10), 1 << 24)


def temporary_bytes(budget: int) -> int:
    return allocated_bytes([slice_elements(budget) * _TEMPORARY_BYTES_PER_ELEMENT // 4] * 4) + 2048
