"""Converts what the host keeps of a bf16 weight from one value of `weight_bits` to another.

The model's weight may be loaded before or after the optimizer, so it is neither read nor changed.
"""

import torch
from torch import Tensor

# The temporary tensors of a conversion hold about this many elements.
_RUN_ELEMENTS = 1 << 18


def _as_remainder(bits: Tensor) -> Tensor:
    """Returns the distance from the bf16 weight to its fp32 value, in units of the last place."""
    if not bits.is_floating_point():
        return bits.int() << (16 - 8 * bits.element_size())
    master = bits.float()
    return master.view(torch.int32) - master.bfloat16().float().view(torch.int32)


def convert(source: Tensor, target: Tensor) -> None:
    """Writes a master or a remainder to a remainder of any width, rounding to nearest."""
    if source.numel() > _RUN_ELEMENTS:
        dim = source.shape.index(max(source.shape))
        for parts in zip(source.chunk(2, dim), target.chunk(2, dim), strict=True):
            convert(*parts)
        return
    dropped, limits = 16 - 8 * target.element_size(), torch.iinfo(target.dtype)
    rounded = (_as_remainder(source) + (1 << dropped >> 1)) >> dropped
    target.copy_(rounded.clamp(limits.min, limits.max))
