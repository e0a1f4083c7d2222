"""The one model of the bytes that a job takes, and of the seconds of its whole step.

`hostadam plan`, the lines that the takeover logs and the memory check all ask it. The
communication between ranks is left out. docs/plan.md has the assumptions.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

import torch

from hostadam import _core
from hostadam._config import Config
from hostadam._options import Precision
from hostadam._placement import fit, gpu_budget, placement, seconds
from hostadam._placement.job import Job, Model
from hostadam._placement.placement import Shard, Side
from hostadam._placement.seconds import Traffic
from hostadam._state import schema

# bitsandbytes has a byte for each moment, and an fp32 scale for every 256 of them.
_PAGED_STATE_BYTES = 2 * (1 + 4 / 256)
# ZeRO-Offload's own step widens and scales the gradient, steps an fp32 master and narrows it.
_ZERO_OFFLOAD_TRAFFIC = 8 + 28 + 6
# The casts, the fused kernel and the split into a weight and its low bits move this much in all.
_GPU_LANE_TRAFFIC = 100


class Cost(NamedTuple):
    """The peak bytes on each GPU, those of all ranks on the host, and the seconds of a step."""

    gpu_bytes: int
    host_bytes: int
    step_seconds: float
    # hostadam sends this share of the gradients to the host in each micro-batch.
    offloaded_share: float = 0


def state_bytes(dtype: torch.dtype, precision: Precision, amsgrad: bool = False) -> float:
    """Counts the state of one element of a weight."""
    moments_and_low_bits = schema.bytes_per_element(
        precision.state_dtype, dtype, precision.weight_bits
    )
    return moments_and_low_bits + torch.float32.itemsize * amsgrad


@functools.lru_cache(maxsize=1024)
def _mean_state_bytes(model: Model, precision: Precision) -> float:
    """Counts one element of the whole model, whose small tensors may have another format."""
    formats = Counter[Precision]()
    for size in model.tensors:
        formats[schema.precision_for_size(size, precision)] += size
    total = sum(state_bytes(model.torch_dtype, one) * count for one, count in formats.items())
    return total / model.params


def sum_bytes(dtype: torch.dtype, config: Config, accumulates: bool) -> int:
    """Counts one element of an offloaded gradient. A single one is widened only to be added to."""
    if config.accumulation_dtype == "bfloat16":
        return torch.bfloat16.itemsize
    is_widened = accumulates and config.accumulation_dtype == "float32"
    return torch.float32.itemsize if is_widened else dtype.itemsize


def deepspeed_buffers(stage: int, dtype: torch.dtype, accumulates: bool) -> int:
    """Counts the host bytes a parameter that DeepSpeed holds under hostadam, beside the moments."""
    if stage == 3 or dtype == torch.bfloat16:
        return 4 + dtype.itemsize
    return 8 + dtype.itemsize * (accumulates and stage == 2)


@functools.lru_cache(maxsize=1024)
def _elements_by_side(model: Model, ranks: int, budget: int) -> Counter[Side]:
    """Counts where each rank's elements have their state, with this much of the GPU for it."""
    shards = [Shard(math.ceil(size / ranks), model.torch_dtype) for size in model.tensors]
    places, found = placement.choose(shards, Config(gpu_state_bytes=budget)).places, Counter[Side]()
    for shard, place in zip(shards, places, strict=True):
        found[place.state] += shard.elements
    return found


def _without_state(job: Job) -> float:
    """The peak while all gradients stay. It comes in the loss, or else at the end of backward,
    where a new gradient exists beside the earlier one to which it is added."""
    at_the_end = job.width * job.model.largest * (job.accumulates + job.model.is_tied)
    gradients = job.width * job.gradient_elements
    return job.weight_bytes + gradients + max(job.activation_bytes, at_the_end)


def with_hostadam(job: Job, config: Config) -> Cost:
    model, width = job.model, job.width
    precision = Precision(config.state_dtype, config.weight_bits)
    if job.zero_stage:
        held = state_bytes(torch.float32, precision)
        buffers = deepspeed_buffers(job.zero_stage, model.torch_dtype, job.accumulates)
        traffic = 2 * held + buffers + 4 + 2 * width
        return _with_deepspeed(job, held + buffers, traffic, config.overlap, _core.RING_BYTES)

    budget = fit.state_budget(job, config)
    kept = _elements_by_side(model, round(model.params / job.state_elements), budget)[Side.DEVICE]
    on_host = max(job.state_elements - kept, 0)
    gpu_state = kept * state_bytes(model.torch_dtype, Precision())
    gpu_state += gpu_budget.temporary_bytes(budget) if kept else 0
    offloaded = fit.leaving_gradients(job, config, on_host, taken=gpu_state + width * kept)

    held = _mean_state_bytes(model, precision)
    summed = sum_bytes(model.torch_dtype, config, job.accumulates)
    # The largest gradient waits beside those in flight, while backward makes the next one.
    waiting = fit.bytes_in_flight(job, config) + width * (model.largest * (1 + model.is_tied))
    on_gpu = _without_state(job)
    if offloaded:
        staying = job.weight_bytes + width * (job.gradient_elements - offloaded)
        in_the_loss = job.activation_bytes + waiting - width * model.largest * model.is_tied
        on_gpu = min(on_gpu, staying + max(in_the_loss, waiting + width * model.next_largest))

    # The kernel reads and writes the state and the weight, which crosses the link both ways.
    with_its_sum = Traffic(2 * held + 2 * width + summed, width, width)
    with_its_gradient = Traffic(2 * held + 3 * width, 2 * width, width)
    step = seconds.Step(
        job,
        host_update=seconds.on_the_host(job, offloaded, with_its_sum)
        + seconds.on_the_host(job, on_host - offloaded, with_its_gradient),
        gpu_update=kept * _GPU_LANE_TRAFFIC / job.machine.gpu_bandwidth,
        overlaps=config.overlap,
        offloaded=offloaded,
        sum_bytes=summed,
        waiting_bytes=waiting,
    )
    host_bytes = job.machine.gpus * (held * on_host + summed * offloaded + _core.RING_BYTES)
    share = offloaded / job.gradient_elements
    return Cost(round(on_gpu + gpu_state), round(host_bytes), step.seconds, share)


def _with_deepspeed(job: Job, held: float, traffic: float, overlaps: bool, ring: int = 0) -> Cost:
    """Stages 2 and 3 move each gradient to the host as soon as it is reduced."""
    on_gpu = _without_state(job) if job.zero_stage == 1 else job.weight_bytes + job.activation_bytes
    update = seconds.on_the_host(job, job.state_elements, Traffic(traffic, 0, job.width))
    # Each later micro-batch's sum goes up, is added to and comes down, while the GPU mostly waits.
    crossings = 1 if job.zero_stage == 1 else 2 * job.micro_batches - 1
    exposed = crossings * job.width * job.state_elements / job.machine.link_bandwidth
    step = seconds.Step(job, host_update=update, overlaps=overlaps)
    host_bytes = job.machine.gpus * (held * job.state_elements + ring)
    return Cost(round(on_gpu), round(host_bytes), step.seconds + exposed)


def zero_offload(job: Job) -> Cost:
    """DeepSpeed's own holds an fp32 master, gradient and moments, and a buffer in the model's
    dtype. Stage 2 has a second such buffer for gradient accumulation."""
    buffers = 2 if job.accumulates and job.zero_stage == 2 else 1
    return _with_deepspeed(job, 16 + buffers * job.width, _ZERO_OFFLOAD_TRAFFIC, overlaps=False)


def on_the_gpu(job: Job) -> Cost:
    """This is fused AdamW at equal precision, for which 16-bit weights need fp32 masters."""
    state = job.state_elements * (8 + 4 * (job.width == 2 or job.zero_stage > 0))
    update = (2 * state + 2 * job.width * job.state_elements) / job.machine.gpu_bandwidth
    return Cost(round(_without_state(job) + state), 0, seconds.Step(job, gpu_update=update).seconds)


def paged_8bit(job: Job) -> Cost:
    """bitsandbytes keeps on the GPU the state that fits, and pages the rest in and out at each
    step. It does not take DTensors, so nothing is sharded."""
    job = job._replace(sharding="ddp")
    fixed, state = _without_state(job), _PAGED_STATE_BYTES * job.state_elements
    paged = min(max(fixed + state + fit.CONTEXT_BYTES - job.machine.gpu_memory, 0), state)
    step = seconds.Step(
        job,
        host_update=2 * seconds.on_the_host(job, paged, Traffic(0, 1, 0)),
        gpu_update=(2 * state + 3 * job.width * job.state_elements) / job.machine.gpu_bandwidth,
    )
    return Cost(round(fixed + state - paged), round(job.machine.gpus * paged), step.seconds)
