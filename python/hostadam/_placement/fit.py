"""What fits a job's machine, and what the options that are "auto" make of the GPU's free memory."""

from hostadam._config import Config
from hostadam._options import AUTO
from hostadam._placement import gpu_budget
from hostadam._placement.job import Job

# CUDA's context and libraries take this much of each GPU.
CONTEXT_BYTES = 1 << 30


def short_of(job: Job, gpu_bytes: float, host_bytes: float) -> list[str]:
    """Names each memory that is too small for these bytes and the headroom."""
    machine = job.machine
    on_gpu, on_host = gpu_bytes + CONTEXT_BYTES, host_bytes + job.host_headroom
    if machine.is_unified:
        return ["unified"] * (machine.gpus * on_gpu + on_host > machine.host_memory)
    return ["GPU"] * (on_gpu > machine.gpu_memory) + ["host"] * (on_host > machine.host_memory)


def _room(job: Job) -> float:
    """The bytes that "auto" may fill with gradients and state."""
    taken = CONTEXT_BYTES + job.weight_bytes + gpu_budget.FRAGMENTATION * job.activation_bytes
    return job.machine.gpu_memory * (1 - gpu_budget.MARGIN) - taken - job.width * job.model.largest


def state_budget(job: Job, config: Config) -> int:
    """Returns `gpu_state_bytes` as a number. "auto" has what is left once all gradients stay."""
    if config.gpu_state_bytes != AUTO:
        return int(config.gpu_state_bytes)
    spare = _room(job) - job.width * job.gradient_elements
    return int(min(max(gpu_budget.SHARE_OF_THE_SPARE * spare, 0), 2**62))


def bytes_in_flight(job: Job, config: Config) -> float:
    if config.offloads_gradients:
        return config.bytes_in_flight
    return min(config.bytes_in_flight, job.machine.gpu_memory * gpu_budget.IN_FLIGHT)


def leaving_gradients(job: Job, config: Config, elements: float, taken: float) -> float:
    """Counts how many of these elements have their gradients sent to the host, once the state on
    the GPU and its own gradients have `taken` bytes."""
    if not (job.gradients_can_leave and config.may_offload_gradients):
        return 0
    if config.offloads_gradients or (config.accumulation_dtype == "float32" and job.width == 2):
        return elements
    room = _room(job) - taken
    if job.width * elements <= room:
        return 0
    room -= job.width * job.model.largest + bytes_in_flight(job, config)
    return elements - max(room, 0) / job.width
