"""The schedule of one step: what the GPU, the link and the host do at the same time."""

from typing import NamedTuple

from hostadam._placement.job import Job

# These two were fitted to a bf16 Llama under Trainer on the timed GPU: what the kernels between the
# products move for each token and each unit of a layer's width, and the time to launch a layer.
_ELEMENTWISE_BYTES = 600
_LAUNCH_SECONDS = 3.5e-3


class Traffic(NamedTuple):
    """The bytes of one element that the host's cores move, and that go down and up the link."""

    cores: float
    down: float
    up: float


def on_the_host(job: Job, elements: float, traffic: Traffic) -> float:
    """A pass is bound by the RAM, which the ranks and their copies share, or by a link."""
    machine = job.machine
    in_memory = machine.gpus * sum(traffic) / machine.host_bandwidth
    return elements * max(in_memory, max(traffic.down, traffic.up) / machine.link_bandwidth)


def _passes(job: Job) -> int:
    """With checkpointing, backward runs the forward again. It then does as much work for the
    inputs' gradients, and as much for those of the weights unless they are frozen."""
    return 3 if job.model.frozen else 4


def _micro_batch(job: Job) -> float:
    """A forward and a backward with nothing to wait for. A micro-batch counts as one sequence."""
    model, machine = job.model.network, job.machine
    multiplied = model.params - (0 if model.is_tied else model.tensors[0])
    # Checkpointing does not repeat the head or a layer's last product: a quarter of a forward.
    products = 2 * (_passes(job) - 1 / 4) * multiplied + 9 * job.tokens * model.width * model.layers
    elementwise = _ELEMENTWISE_BYTES * model.torch_dtype.itemsize / 2 * model.width * model.layers
    on_the_gpu = job.tokens * (products / machine.gpu_flops + elementwise / machine.gpu_bandwidth)
    return max(on_the_gpu, _LAUNCH_SECONDS * model.layers)


class Step(NamedTuple):
    """The work of one step beside its forwards and backwards."""

    job: Job
    host_update: float = 0
    gpu_update: float = 0
    overlaps: bool = False
    # This many elements have their gradients summed on the host, each in this many bytes.
    offloaded: float = 0
    sum_bytes: int = 0
    # This much of them may still be on the GPU when a backward ends.
    waiting_bytes: float = 0

    def _on_the_gpu(self, elements: float, passes: float) -> float:
        return elements * passes * self.job.width / self.job.machine.gpu_bandwidth

    def _backward(self, index: int, forward: float, backward: float) -> float:
        """The time from the start of one backward until the GPU can go on."""
        job = self.job
        if index > 0:
            # A gradient that stays is added to, and one that leaves is copied first.
            backward += self._on_the_gpu(job.gradient_elements - self.offloaded, 3)
            backward += self._on_the_gpu(self.offloaded, 2)
        if not self.offloaded:
            return backward
        traffic = Traffic(job.width + (1 + (index > 0)) * self.sum_bytes, job.width, 0)
        transfer = on_the_host(job, self.offloaded, traffic)
        if index == job.micro_batches - 1:
            # The norm waits for the embedding's gradient, which is the last to be made.
            return max(backward + transfer * min(job.model.largest / self.offloaded, 1), transfer)
        during_the_next_forward = transfer * self.waiting_bytes / (job.width * self.offloaded)
        return max(backward, transfer - min(during_the_next_forward, forward))

    @property
    def seconds(self) -> float:
        job, both = self.job, _micro_batch(self.job)
        forward = both / _passes(job)
        backward = both - forward
        # The norm reads each gradient that is on the GPU, and clipping reads and writes it.
        total = self._on_the_gpu(job.gradient_elements - self.offloaded, 3)
        indices = 0, 1, job.micro_batches - 1
        first, middle, last = (self._backward(i, forward, backward) for i in indices)
        total += first + (middle * (job.micro_batches - 2) + last if job.accumulates else 0)
        total += (job.micro_batches - 1) * forward
        if not self.overlaps:
            return total + self.host_update + self.gpu_update + forward
        # The first forward runs beside the update, once that has reached the first layer.
        start = self.host_update * job.model.tensors[0] / job.model.params
        return total + max(self.host_update, max(start, self.gpu_update) + forward)
