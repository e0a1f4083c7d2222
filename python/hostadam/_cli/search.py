"""Finds the most exact configuration that fits a machine, and the alternatives worth showing."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from hostadam import _options
from hostadam._cli import sizing
from hostadam._cli.quantities import GIB
from hostadam._cli.sizing import Choice, Cost, Job

# A budget on the GPU has to bring the host's bytes down to this share.
_WORTHWHILE = 0.95


class Room(NamedTuple):
    """What the weights, the gradients and the state may take, once the headroom is set aside."""

    gpu_bytes: float
    host_bytes: float

    def short_of(self, cost: Cost) -> list[str]:
        needs = {"GPU": cost.gpu_bytes > self.gpu_bytes, "host": cost.host_bytes > self.host_bytes}
        return [name for name, is_short in needs.items() if is_short]


class Option(NamedTuple):
    choice: Choice
    cost: Cost


def _choices(job: Job, sharding: str, overlap: bool) -> Iterator[Choice]:
    plain, stage = Choice(sharding, overlap), sizing.zero_stage(sharding)
    if overlap and stage in (1, 2) and job.gpus > 1:
        return
    is_bf16 = job.model.dtype == "bfloat16" and not stage
    sums_on_the_host = job.accumulates and sizing.offloads_gradients(job, plain)
    for state_dtype, weight_bits, accumulation_dtype in itertools.product(
        [name for name in _options.STATE_DTYPES if name != "int8" or not stage],
        _options.WEIGHT_BITS if is_bf16 else [32],
        _options.ACCUMULATION_DTYPES if is_bf16 and sums_on_the_host else ["float32"],
    ):
        yield Choice(sharding, overlap, state_dtype, weight_bits, accumulation_dtype)


def _with_spare_gpu_memory(job: Job, choice: Choice, room: Room) -> Option:
    """Gives `gpu_state_bytes` the whole GiBs that are left, as far as they relieve the host."""
    plain = Option(choice, sizing.with_hostadam(job, choice))
    if math.isinf(room.gpu_bytes) or sizing.zero_stage(choice.sharding):
        return plain

    def with_gib(size: int) -> Option:
        larger = choice._replace(gpu_state_bytes=size * GIB)
        return Option(larger, sizing.with_hostadam(job, larger))

    # The budget includes the gradients of its tensors, so it may exceed what is left now.
    sizes = range(int(room.gpu_bytes // GIB) + 1)
    most = bisect.bisect_right(sizes, room.gpu_bytes, key=lambda n: with_gib(n).cost.gpu_bytes) - 1
    host_bytes = with_gib(max(most, 0)).cost.host_bytes
    if host_bytes > _WORTHWHILE * plain.cost.host_bytes:
        return plain
    # Once it holds everything, a larger budget changes nothing.
    least = bisect.bisect_left(
        sizes[:most], -host_bytes, key=lambda n: -with_gib(n).cost.host_bytes
    )
    found = with_gib(least)
    return found if found.cost.gpu_bytes <= room.gpu_bytes else with_gib(most)


def _inexactness(job: Job, choice: Choice) -> tuple[int, ...]:
    """Orders choices by their coarsest rounding first. torch's own sum is in the model's dtype."""
    has_narrow_sum = choice.accumulation_dtype != "float32" or (
        job.accumulates and job.width == 2 and not sizing.offloads_gradients(job, choice)
    )
    state = _options.STATE_DTYPES.index(choice.state_dtype)
    return choice.weight_bits == 16, state, choice.weight_bits == 24, has_narrow_sum


def ranked(job: Job, room: Room, shardings: list[str], overlaps: list[bool]) -> list[Option]:
    """Returns every option, the most exact first. Among equals, overlap and then speed decide."""
    layouts = itertools.product(shardings, overlaps)
    choices = [choice for layout in layouts for choice in _choices(job, *layout)]
    if not choices:
        raise ValueError("on several GPUs, overlap under DeepSpeed needs --sharding zero3")
    return sorted(
        (_with_spare_gpu_memory(job, choice, room) for choice in choices),
        key=lambda o: (_inexactness(job, o.choice), not o.choice.overlap, o.cost.update_seconds),
    )


def alternatives(options: list[Option], room: Room) -> list[Option]:
    """Takes the sharding and overlap that come nearest to fitting, and lists each of their formats
    that saves host memory over all the more exact ones. Each other pair gets its best option."""

    def excess(option: Option) -> tuple[float, float]:
        gpu_bytes, host_bytes, _ = option.cost
        return max(gpu_bytes - room.gpu_bytes, 0), max(host_bytes - room.host_bytes, 0)

    def layout(option: Option) -> tuple[str, bool]:
        return option.choice.sharding, option.choice.overlap

    nearest = sorted(options, key=excess)
    shown: list[Option] = []
    for option in options:
        is_smaller = not shown or option.cost.host_bytes < shown[-1].cost.host_bytes
        if layout(option) == layout(nearest[0]) and is_smaller:
            shown.append(option)
    for option in nearest:
        if layout(option) not in map(layout, shown):
            shown.append(option)
    return shown
