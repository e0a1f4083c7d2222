"""How much of the update overlap hides, on the SIMULATED GPU.

The model computes nothing: each layer keeps the GPU's stream busy for its share of the time.
The hooks' cost is then measured on a real Llama whose tensors are tiny.
"""

import harness  # isort: skip
from simulation import COSTS, simulated_gpu  # isort: skip

import argparse
import functools
import gc
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hostadam
import workloads
from hostadam._frameworks.patching import replaced
from hostadam._overlap import early
from hostadam._overlap.executor import Overlap

LINK_GB_PER_S = 25.0
GPU_BYTES_PER_SECOND = 1e12
ITERATIONS = 3
COLUMNS = {"hidden": (True, 1.0), "embedding frozen": (False, 1.0), "and 25% slack": (False, 1.25)}


def gpt2_layers() -> list[workloads.Shapes]:
    shapes = workloads.gpt2()
    return [shapes[:2], *(shapes[i : i + 12] for i in range(2, 146, 12)), shapes[146:]]


MODELS = {
    "Llama, 24 layers, 374M": (workloads.llama_layers(1024, 24, 32000), False),
    "GPT-2, tied": (gpt2_layers(), True),
}


class Busy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Layer", *weights: Tensor) -> Tensor:
        ctx.layer = layer
        simulated_gpu.compute(layer.seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        simulated_gpu.compute(2 * ctx.layer.seconds)
        return grads[0], None, *(grad.detach() for grad in ctx.layer.grads)


class Layer(nn.Module):
    def __init__(self, shapes: workloads.Shapes) -> None:
        super().__init__()
        self.seconds = 0.0
        for i, weight in enumerate(workloads.random_tensors(shapes, torch.bfloat16, 0)):
            self.register_parameter(str(i), nn.Parameter(weight.cuda()))
        # Their memory is reused, as a GPU's allocator would.
        self.grads = [torch.zeros_like(p) for p in self.parameters()]

    def forward(self, x: Tensor) -> Any:
        return Busy.apply(x, self, *self._parameters.values())


class Job:
    def __init__(self, name: str) -> None:
        shapes, self.is_tied = MODELS[name]
        self.layers = [Layer(layer) for layer in shapes]
        self.model = nn.Sequential(*self.layers)
        self.optimizer = hostadam.AdamW(self.model.parameters())
        # This is the limit of the loop's own call of clip_grad_norm_, if it makes one.
        self.outside_limit: float | None = None
        self.sizes = [sum(p.numel() for p in layer.parameters()) for layer in self.layers]

    def set_forward_seconds(self, seconds: float) -> None:
        """An embedding is a look-up, and costs time only as a tied head."""
        work = [0, *self.sizes[1:]]
        work[-1] += self.is_tied * self.sizes[0]
        for layer, share in zip(self.layers, work, strict=True):
            layer.seconds = seconds * share / sum(work)

    def step(self) -> None:
        if self.outside_limit is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.outside_limit)
        self.optimizer.step()

    def iterate(self) -> float:
        """Seconds an iteration, once the first has filled the pipeline."""
        ends = []
        for _ in range(1 + ITERATIONS):
            self.model(torch.ones((), device="cuda", requires_grad=True)).backward()
            self.step()
            self.optimizer.zero_grad()
            torch.cuda.current_stream().synchronize()
            ends.append(time.perf_counter())
        self.optimizer.synchronize()
        return (ends[-1] - ends[0]) / ITERATIONS


def update_seconds(job: Job, clips: bool) -> float:
    """How long the update takes in the background when the device has nothing else to do."""
    job.set_forward_seconds(0)
    start = time.perf_counter()
    job.model(torch.ones((), device="cuda", requires_grad=True)).backward()
    job.optimizer.synchronize()
    middle = time.perf_counter()
    job.step()
    job.optimizer.synchronize()
    job.optimizer.zero_grad()
    return time.perf_counter() - middle if clips else middle - start


def hidden_share(job: Job, clips: bool, slack: float) -> tuple[float, float]:
    """The update's seconds, and the share of them that an iteration does not add to the device's
    own work. A forward, or without clipping a backward, lasts `slack` times the update."""
    update = statistics.median(update_seconds(job, clips) for _ in range(3))
    forward = slack * (update if clips else update / 2)
    job.set_forward_seconds(forward)
    return update, 1 - (job.iterate() - 3 * forward) / update


def simulated_checksum(weight: Tensor) -> list[Tensor]:
    """The simulator would take this on the CPU. A GPU reads the weight twice."""
    simulated_gpu.compute(2 * weight.nbytes / GPU_BYTES_PER_SECOND)
    return []


def hidden_shares(name: str, clips: bool, rounds: int) -> list[list[str]]:
    """With clipping, the optimizer's own and the loop's take turns."""
    simulated_gpu.configure(link_gb_per_s=LINK_GB_PER_S, timing_only=True, **COSTS)
    job = Job(name)
    job.optimizer.overlap(job.model, micro_batches=None if clips else 1)
    schedules = ("max_grad_norm", "clip_grad_norm_") if clips else ("early start",)
    runs: dict[str, list[list[tuple[float, float]]]] = {s: [[] for _ in COLUMNS] for s in schedules}
    job.outside_limit = 1.0 if clips else None
    job.iterate()
    offloaded = job.optimizer.stats()["host_bytes"]["gradients"] / sum(job.sizes)
    for _ in range(rounds):
        for column, (trains_embedding, slack) in enumerate(COLUMNS.values()):
            job.layers[0].requires_grad_(trains_embedding)
            for schedule in schedules:
                job.optimizer.max_grad_norm = 1.0 if schedule == "max_grad_norm" else None
                job.outside_limit = 1.0 if schedule == "clip_grad_norm_" else None
                runs[schedule][column].append(hidden_share(job, clips, slack))
    job.optimizer.overlap(None)
    return [
        [
            *(name, schedule, harness.milliseconds(update for update, _ in columns[0])),
            *(f"{statistics.median(hidden for _, hidden in run):.0%}" for run in columns),
            f"+{offloaded:.2f}",
        ]
        for schedule, columns in runs.items()
    ]


def peak_gpu_bytes(outside: bool) -> float:
    """Measures a loop that accumulates and clips, in bytes a parameter."""
    simulated_gpu.configure(link_gb_per_s=LINK_GB_PER_S)
    before = torch.cuda.memory_allocated()
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(64))).bfloat16().cuda()
    optimizer = hostadam.AdamW(model.parameters(), max_grad_norm=None if outside else 1.0)
    optimizer.overlap(model, bytes_in_flight=2 << 20)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        for _ in range(2):
            model(torch.ones(1, 512, dtype=torch.bfloat16, device="cuda")).sum().backward()
        if outside:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.overlap(None)
    return (torch.cuda.max_memory_allocated() - before) / (64 * 512 * 512)


def hook_microseconds(micro_batches: int | None, clips: bool = False) -> float:
    """What overlap adds to an iteration, for each tensor. The mode stays on until the forward
    reaches the last layer, as it does when the update lasts that long."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    torch.set_num_threads(1)

    def prepared(overlaps: bool) -> Any:
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=24, **sizes))
        optimizer = hostadam.AdamW(model.parameters(), num_threads=1)
        optimizer.overlap(model if overlaps else None, micro_batches=micro_batches)
        if isinstance(overlap := optimizer._runner.executor, Overlap):
            overlap._guard._background = SlowUpdate(overlap._background, model)  # type: ignore[assignment]
        return functools.partial(iterate, model, optimizer)

    def iterate(model: Any, optimizer: hostadam.AdamW) -> None:
        for _ in range(ITERATIONS):
            workloads.loss_of(model).backward()
            # The plain loop does not clip, so that all of the clipping counts as added.
            if clips and optimizer._runner.executor.gradient_bytes:
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.synchronize()

    timings = harness.interleave({"plain": prepared(False), "overlap": prepared(True)}, 31)
    added = statistics.median(
        a - b for a, b in zip(timings["overlap"], timings["plain"], strict=True)
    )
    return added / ITERATIONS / (24 * 9 + 3) * 1e6


class SlowUpdate:
    """Tells the guard that the update lasts from the step until the head is about to run."""

    def __init__(self, background: Any, model: Any) -> None:
        self.await_update, self.await_all = background.await_update, background.await_all
        self.is_updating = True
        model.model.register_forward_hook(lambda *_: setattr(self, "is_updating", False))
        model.lm_head.register_forward_hook(lambda *_: setattr(self, "is_updating", True))


def draw(path: Path) -> None:
    """A schematic of the three schedules, in which a forward and the update take one unit each."""
    from matplotlib import pyplot

    colours = {
        "forward": "C0",
        "backward": "C1",
        "update": "C2",
        "gradients": "C7",
        "weights": "C8",
    }
    schedules: dict[str, Any] = {
        "plain step": ([("backward", 0, 2), ("forward", 3, 1)], [("update", 2, 1)]),
        "overlap": (
            [("backward", 0, 2), ("forward", 2.15, 1)],
            [("gradients", 0.1, 1.95), ("update", 2.05, 1)],
        ),
        "early start": (
            [("backward", 0, 2), ("forward", 2.1, 1)],
            [("update", 0.1, 1.95), ("weights", 2.05, 0.5)],
        ),
    }
    figure, rows = pyplot.subplots(3, figsize=(7, 3.4), sharex=True, layout="constrained")
    for axes, (title, lanes) in zip(rows, schedules.items(), strict=True):
        for lane, spans in zip(("GPU", "host"), lanes, strict=True):
            for label, start, length in spans:
                bar = axes.barh(lane, length, left=start, color=colours[label], edgecolor="white")
                axes.bar_label(bar, [label], label_type="center", color="white")
        axes.set(xticks=[], ylim=(1.5, -0.5))
        axes.set_title(title, loc="left", fontsize=10)
    figure.supxlabel("time (schematic)", fontsize=10)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--draw", type=Path, help="only write the timeline to this picture")
    args = parser.parse_args()
    if args.draw:
        draw(args.draw)
        return
    # These come first, while the process has not yet held the large models.
    costs = [
        f"{hook_microseconds(*case):.0f}" for case in ((None, False), (None, True), (1, False))
    ]
    # A full collection of torch's own objects would take longer than an update.
    gc.collect()
    gc.freeze()
    cases = [(name, clips) for name in MODELS for clips in (True, False)]
    with replaced(early, "_checksum", simulated_checksum):
        rows = [row for case in cases for row in hidden_shares(*case, args.rounds)]
    harness.print_table(["simulated", "schedule", "update ms", *COLUMNS, "host bytes"], rows)
    peak_gpu_bytes(False)  # cuBLAS keeps the workspace that it takes here.
    peaks = [f"{peak_gpu_bytes(outside):.2f}" for outside in (False, True)]
    header = ["simulated", "max_grad_norm", "clip_grad_norm_"]
    harness.print_table(header, [["peak GPU bytes a parameter", *peaks]])
    header = ["hooks", "overlap", "with clip_grad_norm_", "early start"]
    harness.print_table(header, [["us a tensor a step", *costs]])


if __name__ == "__main__":
    main()
