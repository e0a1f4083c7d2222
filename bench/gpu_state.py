"""What `gpu_state_bytes` takes off the host, on the SIMULATED GPU.

The simulator would run the GPU's part of the norm and the update on the CPU. Here that part only
keeps the stream busy for as long as its memory traffic would on a card with 1 TB/s.
"""

import harness  # isort: skip
from simulation import COSTS, simulated_gpu  # isort: skip

import functools
import statistics
from typing import Any

import torch
from torch import Tensor

import hostadam
import overlap
from hostadam._state import gpu_budget
from hostadam._step.gpu_update import OnGpu
from hostadam._torch import private
from overlap import GPU_BYTES_PER_SECOND

# The casts, the fused kernel and the split into weight and remainder move this much in all.
GPU_BYTES_PER_ELEMENT = 100
SHARES = (0.0, 0.25, 0.5, 0.75)


def occupy_the_stream(self: OnGpu, *_: Any) -> None:
    simulated_gpu.compute(self.param.numel() * GPU_BYTES_PER_ELEMENT / GPU_BYTES_PER_SECOND)


def simulated_norms(grads: list[Tensor], *_: Any, **__: Any) -> list[Tensor]:
    simulated_gpu.compute(sum(grad.nbytes for grad in grads) / GPU_BYTES_PER_SECOND)
    return [*torch.ones(len(grads), device="cuda")]


def budget_for(params: list[Any]) -> int:
    sizes = (width * param.numel() for param in params for width in (4, 4, 2, 2))
    budget = needed = gpu_budget.allocated_bytes(sizes)
    while budget - gpu_budget.temporary_bytes(budget) < needed:
        budget = needed + gpu_budget.temporary_bytes(budget)
    return budget


def host_times() -> list[list[str]]:
    """Times the host's threads in a step without overlap."""
    job = overlap.Job("GPT-2, tied")
    params, total = list(job.model.parameters()), sum(job.sizes)
    for param, grad in zip(params, (g for layer in job.layers for g in layer.grads), strict=True):
        param.grad = grad
    optimizers = {
        str(share): hostadam.AdamW(params, gpu_state_bytes=int(share * budget_for(params)))
        for share in SHARES
    }
    seconds: dict[str, list[float]] = {name: [] for name in optimizers}

    def note(name: str) -> None:
        seconds[name].append(optimizers[name].stats()["last_step_seconds"]["update"])

    steps = {name: functools.partial(optimizer.step) for name, optimizer in optimizers.items()}
    harness.interleave(steps, 11, after=note)
    left = [1 - o.stats()["gpu_state_bytes"] / 10 / total for o in optimizers.values()]
    ratios = [harness.median_ratio(times[1:], seconds["0.0"][1:]) for times in seconds.values()]
    return [
        ["elements left on the host", *(f"{share:.0%}" for share in left)],
        ["the host's time", *(f"{ratio:.0%}" for ratio in ratios)],
    ]


def hidden_share(name: str) -> list[str]:
    """The budget holds the embedding and the first layer."""
    job = overlap.Job(name)
    budget = budget_for([param for layer in job.layers[:2] for param in layer.parameters()])
    job.optimizer = hostadam.AdamW(
        job.model.parameters(), max_grad_norm=1.0, overlap=True, gpu_state_bytes=budget
    )
    job.iterate()
    on_gpu = sum(job.sizes[:2]) * GPU_BYTES_PER_ELEMENT / GPU_BYTES_PER_SECOND
    runs = [overlap.hidden_share(job, True, 1.0) for _ in range(5)]
    job.optimizer.overlap(None)
    return [
        name,
        f"{budget / 2**30:.2f}",
        harness.milliseconds(update for update, _ in runs),
        harness.milliseconds([on_gpu]),
        f"{statistics.median(hidden + on_gpu / update for update, hidden in runs):.0%}",
        f"{statistics.median(hidden for _, hidden in runs):.0%}",
    ]


if __name__ == "__main__":
    OnGpu.update = occupy_the_stream  # type: ignore[assignment, method-assign]
    private.foreach_norm = simulated_norms  # type: ignore[assignment]
    simulated_gpu.configure(link_gb_per_s=overlap.LINK_GB_PER_S, timing_only=True, **COSTS)
    harness.print_table(["simulated; budget", *(f"{share:.0%}" for share in SHARES)], host_times())
    header = ["simulated", "budget GiB", "host's update ms", "GPU's update ms", "hidden"]
    harness.print_table([*header, "less the GPU's"], map(hidden_share, overlap.MODELS))
