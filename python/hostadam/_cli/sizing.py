"""The memory that a job's weights, gradients and optimizer state take."""

from typing import NamedTuple

import torch

from hostadam import _core, _options
from hostadam._optim.attach import BYTES_IN_FLIGHT
from hostadam._state import schema

SHARDINGS = ("ddp", "fsdp", "zero1", "zero2", "zero3")
WEIGHT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Job(NamedTuple):
    """One machine with one rank per GPU, every parameter trained."""

    params: int
    dtype: str
    gpus: int
    sharding: str
    accumulates: bool
    overlaps: bool = False


class Option(NamedTuple):
    name: str
    gpu_bytes: int
    host_bytes: int
    use: str


def _deepspeed_buffers(job: Job) -> int:
    """Bytes a parameter: an fp32 master, an fp32 gradient, and a buffer in the model's dtype.
    Stage 2 has a second such buffer for gradient accumulation."""
    buffers = 2 if job.accumulates and job.sharding == "zero2" else 1
    return 8 + buffers * WEIGHT_BYTES[job.dtype]


def options(job: Job) -> list[Option]:
    """GPU bytes are those of each GPU; host bytes are those of all ranks together."""
    share, width = 1 / job.gpus, WEIGHT_BYTES[job.dtype]
    weights, grads, state = {
        "ddp": (1, 1, 1),
        "zero1": (1, 1, share),
        "zero2": (1, share, share),
    }.get(job.sharding, (share, share, share))
    is_zero = job.sharding.startswith("zero")
    if is_zero and job.overlaps:
        raise ValueError("overlap is not possible under DeepSpeed; use ddp or fsdp")

    def option(name: str, on_gpu: float, on_host: float, use: str, fixed: int = 0) -> Option:
        host_bytes = round(on_host * job.params * state * job.gpus) + fixed
        return Option(name, round(on_gpu * job.params), host_bytes, use)

    # For equal precision, 16-bit weights need fp32 masters on the GPU too.
    on_gpu = state * (8 + 4 * (width == 2 or is_zero))
    found = [option("without hostadam, on the GPU", width * (weights + grads) + on_gpu, 0, "")]
    if is_zero:
        # With offload, stages 2 and 3 move each gradient to the host as soon as it is reduced.
        resident = width * (weights + (job.sharding == "zero1"))
        buffers = _deepspeed_buffers(job)
        found.append(option("without hostadam, ZeRO-Offload", resident, buffers + 8, ""))

    for name in _options.STATE_DTYPES:
        if name == "int8" and job.sharding != "ddp":
            continue
        title = f"hostadam, {name} state"
        if is_zero:
            use = (
                f'hostadam run -- COMMAND, with "offload_optimizer": {{"device": "cpu"}} and '
                f'"optimizer": {{"type": "HostAdamW", "params": {{"state_dtype": "{name}"}}}}'
            )
            found.append(option(title, resident, buffers + schema.bytes_per_element(name), use))
        else:
            use = f'hostadam.AdamW(model.parameters(), state_dtype="{name}")'
            on_host = schema.bytes_per_element(name, getattr(torch, job.dtype))
            ring = _core.RING_BYTES * job.gpus
            on_gpu = width * grads
            if job.overlaps:
                use += " and opt.overlap(model)"
                # DDP's buckets keep the gradients on the GPU.
                if job.gpus == 1 or job.sharding == "fsdp":
                    on_gpu = min(on_gpu, BYTES_IN_FLIGHT / job.params)
                    on_host += 4 if job.accumulates else width
            found.append(option(title, width * weights + on_gpu, on_host, use, ring))
    return found
