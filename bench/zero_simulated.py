"""ZeRO offload on the SIMULATED GPU: host memory, and how much of the update overlap hides.

The model has a Llama's tensors and computes nothing: each layer keeps the GPU's stream busy for its
share of the forward. Every step clips.
"""

import os

os.environ.update(DS_ACCELERATOR="cuda", DS_SKIP_CUDA_CHECK="1", CUDA_VISIBLE_DEVICES="0")
import harness  # isort: skip
from simulation import COSTS, simulated_gpu  # isort: skip

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

import hostadam
import workloads

LINK_GB_PER_S = 25.0
CLIPPING = 1.0


class Busy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seconds: float, weight: Tensor) -> Tensor:
        ctx.shape = weight.shape
        simulated_gpu.compute(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return grads[0], None, grads[0].new_full(ctx.shape, 0.01)


class Layer(nn.Module):
    """It has one tensor, as a linear layer or a norm of a Llama has."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full(shape, 0.02, dtype=torch.bfloat16, device="cuda"))
        self.numel, self.seconds = self.weight.numel(), 0.0

    def forward(self, x: Tensor) -> Any:
        return Busy.apply(x, self.seconds, self.weight)


class Job:
    def __init__(self, width: int, stage: int, micro_batches: int = 1) -> None:
        # The vocabulary is to the width as in Llama 2 7B.
        shapes = workloads.llama_layers(width, 12, 8 * width)
        self.layers = [Layer(shape) for layer in shapes for shape in layer]
        self.numel = sum(layer.numel for layer in self.layers)
        model = nn.Sequential(*self.layers)
        zero = {
            "stage": stage,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
            # These are the values that transformers gives to "auto".
            "reduce_bucket_size": width * width,
            "stage3_prefetch_bucket_size": int(0.9 * width * width),
            "stage3_param_persistence_threshold": 10 * width,
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": micro_batches,
            "bf16": {"enabled": True},
            "gradient_clipping": CLIPPING,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
            "zero_optimization": zero,
        }
        parameters = model.parameters()
        self.engine = deepspeed.initialize(model=model, model_parameters=parameters, config=config)[
            0
        ]

    def forward(self) -> Any:
        loss = self.engine(torch.ones((), dtype=torch.bfloat16, device="cuda", requires_grad=True))
        torch.cuda.current_stream().synchronize()
        return loss

    def train(self) -> None:
        for _ in range(self.engine.gradient_accumulation_steps()):
            self.engine.backward(self.forward())
            self.engine.step()

    def set_forward_seconds(self, seconds: float) -> None:
        """The embedding is a look-up, and takes no time."""
        for layer in self.layers[1:]:
            layer.seconds = seconds * layer.numel / (self.numel - self.layers[0].numel)


def seconds_of(*calls: Callable[[], object]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def peak_bytes(width: int, stage: int, micro_batches: int, state_dtype: str | None) -> float:
    """The most anonymous memory for each parameter, from before the engine until after a step."""
    workloads.join_a_job_of_one("nccl")
    if state_dtype:
        hostadam.deepspeed.enable(state_dtype=state_dtype)
    # A small job first pays for what does not grow with the model, such as the imports.
    (small := Job(16, stage, micro_batches)).train()
    before = peak = harness.proc_bytes("RssAnon")
    with ThreadPoolExecutor() as thread:

        def train() -> int:
            (job := Job(width, stage, micro_batches)).train()
            time.sleep(0.01)
            return job.numel

        numel = thread.submit(train)
        while not numel.done():
            peak = max(peak, harness.proc_bytes("RssAnon"))
            time.sleep(0.001)
    small.engine.destroy()
    return (peak - before) / numel.result()


def memory(width: int, stage: int, micro_batches: int) -> list[str]:
    """Each job has a process of its own, since torch keeps the pinned memory of an earlier one."""
    row = [f"ZeRO-{stage}{', accumulating' * (micro_batches > 1)}"]
    for state_dtype in (None, "float32", "bfloat16"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(peak_bytes, width, stage, micro_batches, state_dtype)
            row.append(f"{peak.result():.1f}")
    return row


def reflows_first_pass(numel: int, threads: int) -> Callable[[], object]:
    """Reflow runs this pass again, in the open, whenever a step clips."""
    from deepspeed.ops.op_builder.cpu.reflow_cpu_adam import ReflowCPUAdamBuilder

    op, settings = ReflowCPUAdamBuilder().load(), (1e-4, 0.9, 0.999, 1e-8, 0.01, True)
    op.reflow_create_adam(0, *settings, False, threads)
    dtypes = torch.float32, torch.bfloat16, torch.float32, torch.float32, torch.bfloat16
    arrays = [torch.full((numel,), 0.01, dtype=dtype) for dtype in dtypes]
    return lambda: op.reflow_adam_update_params_halfgrad(0, 1, *settings, *arrays, 1.0)


def overlap(width: int, stage: int, rounds: int) -> list[str]:
    hostadam.deepspeed.enable(overlap=True)
    (job := Job(width, stage)).train()
    engine, optimizer = job.engine, job.engine.basic_optimizer
    reflow = reflows_first_pass(job.numel, optimizer.stats()["threads"])

    def timed_after_a_backward(*calls: Callable[[], object]) -> float:
        """The gradients must really move, for DeepSpeed to find their norm."""
        simulated_gpu.configure()
        engine.backward(job.forward())
        simulated_gpu.configure(link_gb_per_s=LINK_GB_PER_S, timing_only=True, **COSTS)
        seconds = seconds_of(*calls)
        optimizer.synchronize()
        assert engine.get_global_grad_norm() > CLIPPING
        return seconds

    runs = []
    for _ in range(rounds):
        whole_step = timed_after_a_backward(engine.step, optimizer.synchronize)
        job.set_forward_seconds(whole_step)
        both = timed_after_a_backward(engine.step, torch.no_grad()(job.forward))
        exposed = both - seconds_of(torch.no_grad()(job.forward))
        runs.append((whole_step, exposed, seconds_of(reflow)))
    steps, exposed_times, reflows = zip(*runs, strict=True)
    return [
        f"ZeRO-{stage}, {job.numel / 1e6:.0f}M",
        *map(harness.milliseconds, (steps, exposed_times)),
        f"{1 - harness.median_ratio(exposed_times, steps):.0%}",
        harness.milliseconds(reflows),
        f"{harness.median_ratio(exposed_times, reflows):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "overlap"])
    parser.add_argument("--stages", type=int, nargs="+", choices=[1, 2, 3], default=[2, 3])
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.what == "memory":
        rows = [memory(args.width, stage, count) for stage in args.stages for count in (1, 2)]
        header = ["peak host bytes a parameter, simulated", "stock", "hostadam", "bfloat16 state"]
    else:
        workloads.join_a_job_of_one("nccl")
        rows = [overlap(args.width, stage, args.rounds) for stage in args.stages]
        header = ["simulated", "step ms", "exposed ms", "hidden"]
        header += ["Reflow's first pass ms", "exposed over that"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
