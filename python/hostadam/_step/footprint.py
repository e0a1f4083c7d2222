"""The host memory that an optimizer will take, before it has taken any."""

from typing import NamedTuple

import torch
from torch import Tensor

from hostadam._gradients import keeper
from hostadam._host import memory
from hostadam._options import AUTO, Group, Precision
from hostadam._placement import cost
from hostadam._state import schema, store
from hostadam._step.residence import Residence
from hostadam._torch import layouts, shards


class Size(NamedTuple):
    """The elements that a rank trains, and the host bytes that they will take."""

    elements: int
    nbytes: int
    # The sum of several micro-batches may be wider than one gradient.
    nbytes_with_accumulation: int
    state_bytes: int


def _trained(group: Group) -> list[Tensor]:
    return [p for p in group["params"] if p.requires_grad and not torch.nn.parameter.is_lazy(p)]


def _is_for_the_kernel(param: Tensor) -> bool:
    return param.dtype in layouts.KERNEL_DTYPES and not shards.is_delegated(param)


def expected(groups: list[Group], residence: Residence) -> Size:
    """It leaves aside what the first step will choose to keep on the GPUs."""
    elements, state, sums = 0, 0.0, [0, 0]
    for group in groups:
        precision = Precision.of(group)
        for param in _trained(group):
            # ZeRO-3 empties each parameter, and notes its size.
            elements += (count := getattr(param, "ds_numel", None) or shards.local(param).numel())
            if not _is_for_the_kernel(param):
                continue
            own = schema.precision_for(param, precision)
            state += count * cost.state_bytes(param.dtype, own, group["amsgrad"])
            for accumulates in (
                (False, True) if residence.placer.offloads_the_gradient(param) else ()
            ):
                sums[accumulates] += count * cost.sum_bytes(
                    param.dtype, residence.config, accumulates
                )
    return Size(elements, round(state + sums[0]), round(state + sums[1]), round(state))


def check(groups: list[Group], residence: Residence) -> None:
    """Raises MemoryError if the RAM has no room for the first step."""
    size = expected(groups, residence)
    gradients = size.nbytes - size.state_bytes
    if residence.config.offload_gradients == AUTO:
        gradients = max(gradients, keeper.gradients_without_room())
    rest = gradients - residence.config.gpu_state_bytes
    params = [param for group in groups for param in _trained(group) if _is_for_the_kernel(param)]
    others = store.in_other_formats(params, residence.profile, lambda _: True)
    memory.check(size.state_bytes + rest, [(options, nbytes + rest) for options, nbytes in others])
