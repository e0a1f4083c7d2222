"""Finds the best configuration that fits a machine, and the alternatives that are worth showing."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from hostadam import _options
from hostadam._config import Config
from hostadam._host.memory import GIB
from hostadam._placement import cost
from hostadam._placement.cost import Cost
from hostadam._placement.job import Job

# A budget on the GPU has to bring the host's bytes down to this share.
_WORTHWHILE = 0.95
# The fp32 sum of micro-batches is chosen unless bfloat16 brings the step down to this share.
_WORTH_A_NARROW_SUM = 0.98


class Room(NamedTuple):
    """The bytes that the weights, the gradients and the state may take, beside the headroom."""

    gpu_bytes: float
    host_bytes: float

    def short_of(self, need: Cost) -> list[str]:
        needs = {"GPU": need.gpu_bytes > self.gpu_bytes, "host": need.host_bytes > self.host_bytes}
        return [name for name, is_short in needs.items() if is_short]


class Candidate(NamedTuple):
    """One way to run the job."""

    sharding: str
    config: Config
    cost: Cost


def _configs(job: Job, overlap: bool) -> Iterator[Config]:
    if overlap and job.zero_stage in (1, 2) and job.machine.gpus > 1:
        return
    is_bf16 = job.model.dtype == "bfloat16" and not job.zero_stage
    for offloads, state_dtype, weight_bits, accumulation_dtype in itertools.product(
        [None, not overlap] if job.gradients_can_leave else [None],
        [name for name in _options.STATE_DTYPES if name != "int8" or not job.zero_stage],
        _options.WEIGHT_BITS if is_bf16 else [32],
        _options.ACCUMULATION_DTYPES if is_bf16 and job.accumulates else ["float32"],
    ):
        formats = Config(state_dtype, weight_bits, accumulation_dtype=accumulation_dtype)
        config = dataclasses.replace(formats, overlap=overlap, offload_gradients=offloads)
        if accumulation_dtype == "float32" or (
            config.offloads_gradients and job.gradients_can_leave
        ):
            yield config


def _with_spare_gpu_memory(job: Job, config: Config, room: Room) -> Candidate:
    """Gives `gpu_state_bytes` the whole GiBs that are left, as far as they relieve the host."""

    def with_gib(size: int) -> Candidate:
        larger = dataclasses.replace(config, gpu_state_bytes=size * GIB)
        return Candidate(job.sharding, larger, cost.with_hostadam(job, larger))

    plain = with_gib(0)
    if math.isinf(room.gpu_bytes) or job.zero_stage:
        return plain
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


def _rank(candidate: Candidate) -> tuple[float, ...]:
    """Orders by the coarsest rounding first, and then by speed. torch itself sums micro-batches in
    the model's dtype, so a bfloat16 sum is no rounding that the job has not asked for."""
    config, seconds = candidate.config, candidate.cost.step_seconds
    if config.accumulation_dtype == "float32":
        seconds *= _WORTH_A_NARROW_SUM
    state = _options.STATE_DTYPES.index(config.state_dtype)
    return config.weight_bits == 16, state, config.weight_bits == 24, seconds


def ranked(jobs: list[Job], room: Room, overlaps: list[bool]) -> list[Candidate]:
    """Returns every candidate, the best first. The jobs differ only in their sharding."""
    candidates = [
        _with_spare_gpu_memory(job, config, room)
        for job, overlap in itertools.product(jobs, overlaps)
        for config in _configs(job, overlap)
    ]
    if not candidates:
        raise ValueError("on several GPUs, overlap under DeepSpeed needs --sharding zero3")
    return sorted(candidates, key=_rank)


def alternatives(candidates: list[Candidate], room: Room) -> list[Candidate]:
    """Takes the schedule that comes nearest to fitting, and lists each of its formats that saves
    host memory over all the better ones. Each other schedule gets its best candidate."""

    def excess(candidate: Candidate) -> tuple[float, float]:
        gpu_bytes, host_bytes, _ = candidate.cost
        return max(gpu_bytes - room.gpu_bytes, 0), max(host_bytes - room.host_bytes, 0)

    def schedule(candidate: Candidate) -> tuple[str, bool, bool]:
        return candidate.sharding, candidate.config.overlap, candidate.config.offloads_gradients

    nearest = sorted(candidates, key=excess)
    shown: list[Candidate] = []
    for candidate in candidates:
        is_smaller = not shown or candidate.cost.host_bytes < shown[-1].cost.host_bytes
        if candidate is nearest[0] or (schedule(candidate) == schedule(nearest[0]) and is_smaller):
            shown.append(candidate)
    for candidate in nearest:
        if schedule(candidate) not in map(schedule, shown):
            shown.append(candidate)
    return shown
