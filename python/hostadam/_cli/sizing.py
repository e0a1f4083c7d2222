"""The memory that a job's weights, gradients and optimizer state take, and its update's time."""

import functools
import math
from typing import NamedTuple

import torch

from hostadam import _core
from hostadam._cli.models import Model
from hostadam._optim.attach import BYTES_IN_FLIGHT
from hostadam._state import gpu_budget, schema

SHARDINGS = ("ddp", "fsdp", "zero1", "zero2", "zero3")
_GPU_BYTES_PER_SECOND = 1e12
# bitsandbytes has a byte for each moment, and an fp32 scale for every 256 of them.
_PAGED_STATE_BYTES = 2 * (1 + 4 / 256)
# ZeRO-Offload's own update scales the gradient, steps an fp32 master and narrows it.
_ZERO_OFFLOAD_TRAFFIC = 8 + 28 + 6


class Job(NamedTuple):
    """One machine with one rank per GPU, and every parameter trained."""

    model: Model
    gpus: int
    accumulates: bool
    # These are in bytes a second: the host's memory, and each GPU's link in one direction.
    host_bandwidth: float
    link_bandwidth: float

    @property
    def width(self) -> int:
        return self.model.torch_dtype.itemsize


class Choice(NamedTuple):
    """The job's sharding, and then the options of the optimizer with their defaults."""

    sharding: str = "ddp"
    overlap: bool = False
    state_dtype: str = "float32"
    weight_bits: int = 32
    accumulation_dtype: str = "float32"
    gpu_state_bytes: int = 0


class Cost(NamedTuple):
    # These are the bytes on each GPU, and those of all ranks together on the host.
    gpu_bytes: int
    host_bytes: int
    update_seconds: float


class _Shares(NamedTuple):
    """The number of elements that each rank has of the weights, the gradients and the state."""

    weights: float
    grads: float
    state: float

    @staticmethod
    def of(job: Job, sharding: str) -> "_Shares":
        sharded = {"ddp": 0, "zero1": 1, "zero2": 2}.get(sharding, 3)
        whole, part = job.model.params, job.model.params / job.gpus
        return _Shares(*[whole] * (3 - sharded), *[part] * sharded)


def zero_stage(sharding: str) -> int:
    """Returns 0 outside DeepSpeed."""
    return int(sharding.removeprefix("zero")) if sharding.startswith("zero") else 0


def offloads_gradients(job: Job, choice: Choice) -> bool:
    """DDP's buckets keep the gradients on the GPU, and DeepSpeed moves them itself."""
    is_ours = choice.sharding == "fsdp" or (choice.sharding, job.gpus) == ("ddp", 1)
    return choice.overlap and is_ours


def deepspeed_buffers(stage: int, dtype: torch.dtype, accumulates: bool) -> int:
    """Counts the host bytes a parameter that DeepSpeed holds under hostadam, beside the moments."""
    if stage == 3 or dtype == torch.bfloat16:
        return 4 + dtype.itemsize
    return 8 + dtype.itemsize * (accumulates and stage == 2)


def _seconds(job: Job, elements: float, traffic: float, downloaded: float) -> float:
    """An update is bound by the host's memory, which the ranks share, or by each rank's link."""
    return elements * max(job.gpus * traffic / job.host_bandwidth, downloaded / job.link_bandwidth)


def _resident_gradients(job: Job, elements: float) -> float:
    """A new gradient exists beside the earlier one to which it is added."""
    model = job.model
    return job.width * (elements + model.largest * (job.accumulates + model.is_tied))


@functools.cache
def _kept_on_the_gpu(model: Model, shards: int, budget: int) -> int:
    """Counts the elements that `gpu_state_bytes` chooses: each tensor that still fits, in order."""
    dtypes = [*schema.dtypes("float32", model.torch_dtype).values(), model.torch_dtype]
    room, kept = budget - gpu_budget.temporary_bytes(budget), 0
    for elements in (math.ceil(whole / shards) for whole in model.tensors):
        cost = gpu_budget.allocated_bytes(elements * dtype.itemsize for dtype in dtypes)
        if cost <= room:
            room, kept = room - cost, kept + elements
    return kept


def _with_deepspeed(job: Job, sharding: str, held: float, traffic: float, fixed: int = 0) -> Cost:
    """Stages 2 and 3 move each gradient to the host as soon as it is reduced."""
    shares = _Shares.of(job, sharding)
    on_gpu = job.width * shares.weights
    if sharding == "zero1":
        on_gpu += _resident_gradients(job, shares.grads)
    seconds = _seconds(job, shares.state, traffic + job.width, job.width)
    return Cost(round(on_gpu), round(job.gpus * (held * shares.state + fixed)), seconds)


def with_hostadam(job: Job, choice: Choice) -> Cost:
    model, width, shares = job.model, job.width, _Shares.of(job, choice.sharding)
    if stage := zero_stage(choice.sharding):
        held = schema.bytes_per_element(choice.state_dtype)
        buffers = deepspeed_buffers(stage, model.torch_dtype, job.accumulates)
        traffic = 2 * held + buffers + 4 + width
        return _with_deepspeed(job, choice.sharding, held + buffers, traffic, _core.RING_BYTES)

    budget = choice.gpu_state_bytes
    kept = _kept_on_the_gpu(model, round(model.params / shares.state), budget)
    kept_bytes = kept * (schema.bytes_per_element("float32", model.torch_dtype) + width)
    on_host = max(shares.state - kept, 0)
    held = schema.bytes_per_element(choice.state_dtype, model.torch_dtype, choice.weight_bits)
    # The kernel reads and writes the state and the weight, and so do the copies with the weight.
    traffic, downloaded = 2 * held + 4 * width, width
    grads = _resident_gradients(job, on_host)
    if offloads_gradients(job, choice):
        # The largest gradient waits beside those in flight, while backward makes the next one.
        waiting = model.largest * (1 + model.is_tied) + model.next_largest
        grads = min(grads, BYTES_IN_FLIGHT + width * waiting)
        is_wide = job.accumulates and choice.accumulation_dtype == "float32"
        held, traffic = held + (4 if is_wide else width), traffic + (4 if is_wide else width)
    else:
        traffic, downloaded = traffic + 2 * width, 2 * width
    return Cost(
        round(
            width * shares.weights
            + grads
            + kept_bytes
            + gpu_budget.temporary_bytes(budget) * (kept > 0)
        ),
        round(job.gpus * (held * on_host + _core.RING_BYTES)),
        max(_seconds(job, on_host, traffic, downloaded), 2 * kept_bytes / _GPU_BYTES_PER_SECOND),
    )


def _without_state(job: Job, shares: _Shares) -> float:
    return job.width * shares.weights + _resident_gradients(job, shares.grads)


def on_the_gpu(job: Job, sharding: str) -> Cost:
    """This is fused AdamW at equal precision, for which 16-bit weights need fp32 masters."""
    shares = _Shares.of(job, sharding)
    state = shares.state * (8 + 4 * (job.width == 2 or zero_stage(sharding) > 0))
    seconds = (2 * state + 2 * job.width * shares.state) / _GPU_BYTES_PER_SECOND
    return Cost(round(_without_state(job, shares) + state), 0, seconds)


def paged_8bit(job: Job, gpu_room: float) -> Cost:
    """bitsandbytes keeps on the GPU the state that fits in `gpu_room`, and pages the rest in and
    out at each step. It does not take DTensors, so nothing is sharded."""
    shares = _Shares.of(job, "ddp")
    fixed, state = _without_state(job, shares), _PAGED_STATE_BYTES * shares.state
    paged = min(max(fixed + state - gpu_room, 0), state)
    seconds = (2 * state + 3 * job.width * shares.state) / _GPU_BYTES_PER_SECOND
    return Cost(
        round(fixed + state - paged),
        round(job.gpus * paged),
        seconds + _seconds(job, paged, 2, 2),
    )


def zero_offload(job: Job, sharding: str) -> Cost:
    """DeepSpeed's own holds an fp32 master, gradient and moments, and a buffer in the model's
    dtype. Stage 2 has a second such buffer for gradient accumulation."""
    buffers = 2 if job.accumulates and sharding == "zero2" else 1
    return _with_deepspeed(job, sharding, 16 + buffers * job.width, _ZERO_OFFLOAD_TRAFFIC)
