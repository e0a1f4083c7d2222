"""The private names of torch that hostadam relies on. Check these against each new release."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

disable_dynamo = _disable_dynamo
foreach_norm = torch._foreach_norm
# The public function checks its argument first, which shows in a small step.
increment_versions: Callable[[list[Tensor]], None] = torch._C._increment_version


def is_profiling() -> bool:
    # torch keeps this flag for checks that must not pay for a call into its library.
    return torch.autograd.profiler._is_profiler_enabled


def unscales_by_itself(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def note_step_for_schedulers(optimizer: Any) -> None:
    """A scheduler warns if it is stepped before its optimizer has been."""
    optimizer._opt_called = True


def forbid_access(storage: torch.UntypedStorage, message: str) -> None:
    """Drops the storage's memory, and makes every use of it raise RuntimeError."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def is_starting_data_loader_workers() -> bool:
    """Whether the constructor of a DataLoader's iterator is among this thread's callers."""
    iterator_class = torch.utils.data.dataloader._BaseDataLoaderIter
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_constructor = frame.f_code.co_name == "__init__"
        if is_constructor and isinstance(frame.f_locals.get("self"), iterator_class):
            return True
        frame = frame.f_back
    return False


def process_groups() -> list[Any]:
    """Returns the groups that this rank belongs to, in the order in which they were made."""
    return list(torch.distributed.distributed_c10d._world.pg_group_ranks)
