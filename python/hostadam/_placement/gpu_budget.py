"""The margins of a GPU's memory, and what counts against `gpu_state_bytes`."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist

# The update has an fp32 weight, an fp32 gradient and a few narrower temporaries for each element.
_TEMPORARY_BYTES_PER_ELEMENT = 12
_SMALL_BLOCK_BYTES = 1 << 20
# Under "auto", the first of these shares of a card always stays free, and the second is for
# gradients on their way to the host.
MARGIN, IN_FLIGHT = 1 / 32, 1 / 64
# Activations take this much more than their bytes, as they do not fill the allocator's segments.
FRAGMENTATION = 1.25
# State cannot make way for a longer batch, as gradients can, so it leaves some room.
SHARE_OF_THE_SPARE = 0.9


def agreed(spare_bytes: float, gpu: int | None) -> int:
    """Returns the budget for "auto". All ranks must call it, and they get the smallest."""
    budget = int(spare_bytes * SHARE_OF_THE_SPARE) if 0 < spare_bytes < math.inf else 0
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return budget
    device = "cpu" if "cpu:" in dist.get_backend_config() else torch.device("cuda", gpu or 0)
    dist.all_reduce(least := torch.tensor(budget, device=device), dist.ReduceOp.MIN)
    return int(least)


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
