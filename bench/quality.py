"""Trains a small GPT with each state format beside torch's fp32 AdamW, and plots held-out loss."""

import harness  # isort: skip

import argparse
import functools
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import hostadam

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from help_text import CONTEXT, tokens_for
from small_gpt import GPT, loss_of

NAMES = ("torch", "float32", "bfloat16", "int8")
SEEDS = (0, 1, 2)
SETTINGS: dict[str, Any] = {"lr": 3e-3, "betas": (0.9, 0.999), "weight_decay": 0.1}
EVALUATIONS = 20


def train(steps: int, name: str, seed: int) -> list[float]:
    """Weights are fp32 throughout, so only the moments' format differs."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    tokens = tokens_for(None)
    split = len(tokens) * 9 // 10
    windows = tokens[:split].unfold(0, CONTEXT + 1, 1)
    held_out = tokens[split:].unfold(0, CONTEXT + 1, 3 * CONTEXT)
    model = GPT(vocabulary=256, context=CONTEXT, width=128, layers=2)
    optimizer: torch.optim.Optimizer
    if name == "torch":
        optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
    else:
        extras: dict[str, Any] = {"state_dtype": name, "seed": seed, "num_threads": 1}
        optimizer = hostadam.AdamW(model.parameters(), **extras, **SETTINGS)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, SETTINGS["lr"], steps, pct_start=0.05, cycle_momentum=False
    )

    curve = []
    for step in range(1, steps + 1):
        loss_of(model, windows[torch.randint(len(windows), (8,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (steps // EVALUATIONS) == 0:
            with torch.no_grad():
                curve.append(loss_of(model, held_out).item())
    return curve


def plot(curves: dict[str, list[list[float]]], steps: int, path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    whole, end = figure.subplots(1, 2, width_ratios=(2, 1))
    for position, (name, runs) in enumerate(curves.items()):
        points = list(zip(*runs, strict=True))
        at = [(i + 1) * (steps // EVALUATIONS) for i in range(len(points))]
        whole.plot(at, list(map(statistics.mean, points)), label=name, linewidth=1)
        whole.fill_between(at, list(map(min, points)), list(map(max, points)), alpha=0.15)
        end.scatter([position] * len(runs), points[-1])
    whole.set(xlabel="step", ylabel="held-out loss", title="mean and range of three seeds")
    whole.legend()
    end.set(xticks=range(len(curves)), xticklabels=list(curves), title="final loss of each seed")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/quality.png")
    args = parser.parse_args()
    run = functools.partial(train, args.steps)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {name: [pool.submit(run, name, seed) for seed in SEEDS] for name in NAMES}
        curves = {name: [job.result() for job in seeds] for name, seeds in jobs.items()}
    plot(curves, args.steps, args.plot)

    reference = [curve[-1] for curve in curves["torch"]]
    rows = []
    for name, runs in curves.items():
        finals = [curve[-1] for curve in runs]
        mean = statistics.mean(finals)
        within = "yes" if min(reference) <= mean <= max(reference) else "NO"
        rows.append([name, ", ".join(f"{loss:.4f}" for loss in finals), f"{mean:.4f}", within])
    harness.print_table(["state", "final loss by seed", "mean", "within torch's range"], rows)


if __name__ == "__main__":
    main()
