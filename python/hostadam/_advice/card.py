"""The GPU's memory at the moment when an allocation failed.

The figures come from torch's message. By the time that the job has died, backward has freed its
graph, and Lightning has moved the model to the CPU.
"""

import re
from typing import NamedTuple

import torch

from hostadam import _options

_SIZE = r"([\d.]+ (?:bytes|[KMGT]iB))"
# The context, the libraries' kernels and NCCL take up to this much outside torch's allocator.
_OWN_OVERHEAD_BYTES = 3 << 29


class Card(NamedTuple):
    """One GPU, with its sizes in bytes."""

    number: int
    total: int
    # This is less than the total after `set_per_process_memory_fraction`.
    allowed: int
    free: int
    requested: int
    allocated: int
    # torch's allocator has this much in blocks that no tensor uses.
    cached: int
    # The driver counts this much for the process. It is 0 where torch could not ask.
    own: int = 0

    @property
    def of_other_processes(self) -> int:
        own = self.own or self.allocated + self.cached
        rest = self.total - self.free - own
        return rest if rest > (0 if self.own else _OWN_OVERHEAD_BYTES) else 0

    @property
    def room(self) -> int:
        """The most that this process's tensors could have taken."""
        return min(self.allowed, self.allocated + self.cached + self.free)


def _find(pattern: str, text: str) -> int:
    match = re.search(pattern.format(_SIZE), text)
    return _options.byte_count("size", match[1].removesuffix(" bytes")) if match else 0


def is_in_use() -> bool:
    """Whether torch has had memory on the current GPU. Asking does not initialise CUDA."""
    return bool(torch.cuda.is_initialized()) and torch.cuda.max_memory_reserved() > 0


def _as_it_is_now(requested: int) -> Card:
    number = torch.cuda.current_device()
    free, total = torch.cuda.mem_get_info(number)
    allowed = round(total * torch.cuda.get_per_process_memory_fraction(number))
    allocated = torch.cuda.memory_allocated(number)
    cached = torch.cuda.memory_reserved(number) - allocated
    return Card(number, total, allowed, free, requested, allocated, cached)


def at_the_failure(text: str) -> Card | None:
    """Reads an OutOfMemoryError's text. Where that has no figures, it asks a GPU that is in use."""
    requested = _find("(?:Tried to allocate|Requested *:) {}", text)
    if not (gpu := re.search(r"GPU (\d+) has a total capacity", text)):
        return _as_it_is_now(requested) if is_in_use() else None
    total = _find("total capacity of {}", text)
    return Card(
        number=int(gpu[1]),
        total=total,
        allowed=_find("{} allowed", text) or total,
        free=_find("{} is free", text),
        requested=requested,
        allocated=_find("{} is allocated by PyTorch", text),
        cached=_find("{} is reserved by PyTorch but unallocated", text),
        own=_find("this process has {} memory in use", text),
    )
