"""The bits of a 16-bit weight's fp32 value that its state keeps, in torch's operators."""

import torch
from torch import Tensor

from hostadam import _core
from hostadam._state.schema import State

# The temporary tensors of a conversion hold about this many elements.
_RUN_ELEMENTS = 1 << 18


def _as_remainder(bits: Tensor) -> Tensor:
    """Returns the distance from the bf16 weight to its fp32 value, in units of the last place."""
    if not bits.is_floating_point():
        return bits.int() << (16 - 8 * bits.element_size())
    master = bits.float()
    return master.view(torch.int32) - master.bfloat16().float().view(torch.int32)


def convert(source: Tensor, target: Tensor) -> None:
    """Writes a master or a remainder to a remainder of any width, rounding to nearest.

    The model's weight may be loaded before or after the optimizer, so it is not read.
    """
    if source.numel() > _RUN_ELEMENTS:
        dim = source.shape.index(max(source.shape))
        for parts in zip(source.chunk(2, dim), target.chunk(2, dim), strict=True):
            convert(*parts)
        return
    dropped, limits = 16 - 8 * target.element_size(), torch.iinfo(target.dtype)
    rounded = (_as_remainder(source) + (1 << dropped >> 1)) >> dropped
    target.copy_(rounded.clamp(limits.min, limits.max))


def joined(weight: Tensor, state: State) -> Tensor:
    """Returns the weight in fp32. The low bits count only where they still suit it."""
    master = weight.float()
    if (stored := state.get(_core.MASTER_KEY)) is not None:
        return torch.where(stored.to(weight.dtype) == weight, stored, master, out=stored)
    if (remainder := state.get("remainder")) is not None:
        has_none = weight.isfinite().logical_and_(weight).logical_not_()
        master.view(torch.int32).add_(remainder.masked_fill_(has_none, 0))
    return master


def split(master: Tensor, weight: Tensor, state: State) -> None:
    """Writes the result of `joined` back, and uses it up."""
    if (remainder := state.get("remainder")) is not None:
        # CUDA's own NaN has every bit set, and would carry into the sign.
        bits = master.masked_fill_(master.isnan(), torch.nan).view(torch.int32)
        bits.sub_(remainder.copy_(bits))
    if master is not weight:
        weight.copy_(master)
