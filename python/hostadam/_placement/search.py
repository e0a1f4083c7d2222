"""Finds the best configuration that fits a machine, and the alternatives that are worth showing."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hostadam import _options
from hostadam._config import Config
from hostadam._options import AUTO
from hostadam._placement import cost, fit
from hostadam._placement.cost import Cost
from hostadam._placement.job import Job, Model

# A flag that the job fits without has to make the step this many times as fast.
_NOTICEABLE = 1.05
_MOST_SHOWN = 4
_SIZES = range(10**7, 10**13, 10**7)


class Candidate(NamedTuple):
    """One way to run the job with hostadam."""

    job: Job
    config: Config
    cost: Cost

    @staticmethod
    def of(job: Job, config: Config) -> "Candidate":
        return Candidate(job, config, cost.with_hostadam(job, config))

    @property
    def short_of(self) -> list[str]:
        return fit.short_of(self.job, self.cost.gpu_bytes, self.cost.host_bytes)

    @property
    def rounding(self) -> tuple[int, ...]:
        """Orders the formats from the most exact to the least."""
        bits, state = self.config.weight_bits, _options.STATE_DTYPES.index(self.config.state_dtype)
        return bits == 16, state, bits == 24, self.config.accumulation_dtype != AUTO


def _configs(job: Job, overlaps: list[bool]) -> Iterator[Config]:
    is_ours, dtype = not job.zero_stage, job.model.dtype
    can_overlap = job.zero_stage not in (1, 2) or job.machine.gpus == 1
    can_narrow = dtype == "float32" and job.gradients_can_leave
    choices: dict[str, list[Any]] = {
        "state_dtype": [name for name in _options.STATE_DTYPES if name != "int8" or is_ours],
        "weight_bits": [*_options.WEIGHT_BITS] if dtype == "bfloat16" and is_ours else [32],
        "accumulation_dtype": [AUTO, "bfloat16"] if can_narrow else [AUTO],
        "overlap": [overlap for overlap in overlaps if can_overlap or not overlap],
        "offload_gradients": [AUTO, True] if job.gradients_can_leave else [AUTO],
        "gpu_state_bytes": [0, AUTO] if is_ours and math.isfinite(job.machine.gpu_memory) else [0],
    }
    for values in itertools.product(*choices.values()):
        yield Config(**dict(zip(choices, values, strict=True)))


def _rank(candidate: Candidate) -> tuple[float, ...]:
    config = candidate.config
    flags = len(config.changes("overlap", "gpu_state_bytes"))
    seconds = candidate.cost.step_seconds * _NOTICEABLE**flags
    return *candidate.rounding, config.offloads_gradients, seconds


def ranked(jobs: list[Job], overlaps: list[bool]) -> list[Candidate]:
    """Returns every candidate, the best first. The jobs differ only in their sharding."""
    candidates = [Candidate.of(job, config) for job in jobs for config in _configs(job, overlaps)]
    if not candidates:
        raise ValueError("on several GPUs, overlap under DeepSpeed needs --sharding zero3")
    return sorted(candidates, key=_rank)


def nearest(candidates: list[Candidate]) -> Candidate:
    """Returns the first that fits, or else the one that lacks the least, on the GPU above all."""

    def lack(candidate: Candidate) -> tuple[float, float]:
        on_gpu, on_host, short = *candidate.cost[:2], candidate.short_of
        # A flag that saves next to nothing would only confuse the advice.
        saving = _NOTICEABLE**candidate.config.offloads_gradients
        return on_gpu * saving * ("GPU" in short), (on_gpu + on_host) * bool({*short} - {"GPU"})

    return min(candidates, key=lack)


def alternatives(candidates: list[Candidate], chosen: Candidate) -> list[Candidate]:
    """Returns `chosen` and a few others that tell the user something: those with no flags, with
    another sharding, with the formats on either side, and with more flags for speed."""

    def with_its_schedule(one: Candidate) -> bool:
        names = "overlap", "offload_gradients", "gpu_state_bytes"
        return one.job is chosen.job and one.config.changes(*names) == chosen.config.changes(*names)

    formats = list(filter(with_its_schedule, candidates))
    host_bytes = chosen.cost.host_bytes
    larger = [one for one in formats if one.rounding < chosen.rounding]
    smaller = [one for one in formats if _NOTICEABLE * one.cost.host_bytes < host_bytes]
    alike = [one for one in candidates if one.rounding == chosen.rounding]
    alike = [one for one in alike if not one.config.offloads_gradients]
    own = [one for one in alike if one.job is chosen.job]
    plain = dataclasses.replace(Config(), overlap=min(one.config.overlap for one in candidates))
    others = [
        Candidate.of(chosen.job, plain),
        next((one for one in alike if one.job is not chosen.job), None),
        min(larger, key=lambda one: one.cost.host_bytes, default=None),
        min(own, key=lambda one: one.cost.step_seconds),
        next(iter(smaller), None),
    ]
    distinct = {chosen.cost: chosen}
    for one in filter(None, others):
        distinct.setdefault(one.cost, one)
    return list(distinct.values())[:_MOST_SHOWN]


def _most(values: range, job_with: Callable[[int], Job], config: Config) -> int:
    def is_too_many(value: int) -> bool:
        return bool(Candidate.of(job_with(value), config).short_of)

    fitting = bisect.bisect_left(values, True, key=is_too_many)
    return values[fitting - 1] if fitting else 0


def most_tokens(job: Job, config: Config) -> int:
    """Returns the longest micro-batch that fits among those shorter than the job's, or 0."""
    return _most(range(64, job.tokens, 64), lambda tokens: job._replace(tokens=tokens), config)


def most_params(job: Job, config: Config) -> int:
    """Returns the size of the largest usual language model that fits in the job's place, or 0."""
    return _most(_SIZES, lambda n: job._replace(model=Model.of_size(n, job.model.dtype)), config)
