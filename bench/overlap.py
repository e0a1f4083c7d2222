"""How much of the update overlap hides, on the SIMULATED GPU.

The model computes nothing: each layer keeps the GPU's stream busy for its share of the time.
The hooks' cost is then measured on a real Llama whose tensors are tiny.
"""

import harness  # isort: skip
from simulation import COSTS, simulated_gpu  # isort: skip

import argparse
import functools
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hostadam
import workloads
from hostadam._overlap.schedule import Overlap

LINK_GB_PER_S = 25.0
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
        self.sizes = [sum(p.numel() for p in layer.parameters()) for layer in self.layers]

    def set_forward_seconds(self, seconds: float) -> None:
        """An embedding is a look-up, and costs time only as a tied head."""
        work = [0, *self.sizes[1:]]
        work[-1] += self.is_tied * self.sizes[0]
        for layer, share in zip(self.layers, work, strict=True):
            layer.seconds = seconds * share / sum(work)

    def iterate(self) -> float:
        """Seconds an iteration, once the first has filled the pipeline."""
        ends = []
        for _ in range(1 + ITERATIONS):
            self.model(torch.ones((), device="cuda", requires_grad=True)).backward()
            self.optimizer.step()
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
    job.optimizer.step()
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


def hidden_shares(name: str, clips: bool, rounds: int) -> list[str]:
    simulated_gpu.configure(link_gb_per_s=LINK_GB_PER_S, timing_only=True, **COSTS)
    job = Job(name)
    job.optimizer.max_grad_norm = 1.0 if clips else None
    job.optimizer.overlap(job.model, micro_batches=None if clips else 1)
    job.iterate()
    parked = job.optimizer.stats()["host_bytes"]["gradients"] / sum(job.sizes)
    runs: list[list[tuple[float, float]]] = [[] for _ in COLUMNS]
    for _ in range(rounds):
        for run, (trains_embedding, slack) in zip(runs, COLUMNS.values(), strict=True):
            job.layers[0].requires_grad_(trains_embedding)
            run.append(hidden_share(job, clips, slack))
    job.optimizer.overlap(None)
    return [
        name,
        "clipping" if clips else "early start",
        harness.milliseconds(update for update, _ in runs[0]),
        *(f"{statistics.median(hidden for _, hidden in run):.0%}" for run in runs),
        f"+{parked:.2f}",
    ]


def hook_microseconds(micro_batches: int | None) -> float:
    """What overlap adds to an iteration, for each tensor. The mode stays on for the whole
    forward, as it is when the update lasts that long."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    torch.set_num_threads(1)

    def prepared(overlaps: bool) -> Any:
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=24, **sizes))
        optimizer = hostadam.AdamW(model.parameters(), num_threads=1)
        optimizer.overlap(model if overlaps else None, micro_batches=micro_batches)
        if isinstance(overlap := optimizer._runner.executor, Overlap):
            overlap.guard._background = StillUpdating(overlap.background)  # type: ignore[assignment]
        return functools.partial(iterate, model, optimizer)

    def iterate(model: Any, optimizer: hostadam.AdamW) -> None:
        for _ in range(ITERATIONS):
            workloads.loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.synchronize()

    timings = harness.interleave({"plain": prepared(False), "overlap": prepared(True)}, 31)
    added = statistics.median(
        a - b for a, b in zip(timings["overlap"], timings["plain"], strict=True)
    )
    return added / ITERATIONS / (24 * 9 + 3) * 1e6


class StillUpdating:
    is_updating = True

    def __init__(self, background: Any) -> None:
        self.await_update, self.await_all = background.await_update, background.await_all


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
    rows = [hidden_shares(name, clips, args.rounds) for name in MODELS for clips in (True, False)]
    header = ["update ms", *COLUMNS, "host bytes"]
    harness.print_table(["simulated", "schedule", *header], rows)
    costs = [f"{hook_microseconds(micro_batches):.0f}" for micro_batches in (None, 1)]
    harness.print_table(["hooks", "overlap", "early start"], [["us a tensor a step", *costs]])


if __name__ == "__main__":
    main()
