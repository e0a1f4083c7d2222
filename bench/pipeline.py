"""How near the CUDA pipeline comes to its slowest stage. SIMULATED, on the driver's test double."""

import harness  # isort: skip

import functools
import statistics
import sys
from pathlib import Path

import torch

import hostadam
import workloads

sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
import driver_double as driver_double

# Assumed, not measured: what a copy adds on the link, and the CPU time of a call or a batch entry.
COSTS = {"copy_us": 1.5, "call_us": 3.0, "batch_entry_us": 0.5}
LINKS_GB_PER_S = (6.0, 12.0, 25.0)
WORKLOADS = {"GPT-2": workloads.gpt2(), "LoRA, 448 of 32k": workloads.lora()}


def step_on_link(optimizer: hostadam.AdamW, gb_per_s: float, batched: bool) -> None:
    driver_double.configure(
        link_gb_per_s=gb_per_s, skip_bytes=True, refuse_batches=not batched, **COSTS
    )
    optimizer.step()


def run(title: str, shapes: workloads.Shapes, batched: bool) -> list[list[str]]:
    on_host = workloads.random_parameters(shapes, torch.bfloat16)
    on_device = workloads.with_grads(
        [driver_double.adopt(p.detach().clone()) for p in on_host],
        [driver_double.adopt(p.grad.clone()) for p in on_host if p.grad is not None],
    )
    in_place, piped = hostadam.AdamW(on_host), hostadam.AdamW(on_device)
    driver_double.configure(refuse_batches=not batched)
    in_place.step()
    piped.step()
    if not all(map(torch.equal, on_host, on_device)):
        raise AssertionError("the pipeline and the in-place update disagree")

    rows = []
    for gb_per_s in LINKS_GB_PER_S:
        step = functools.partial(step_on_link, piped, gb_per_s, batched)
        timings = harness.interleave({"update": in_place.step, "pipeline": step}, rounds=21)
        counts = driver_double.counts()
        download, upload = counts.download_us / 1e6, counts.upload_us / 1e6
        slowest = [max(update, download, upload) for update in timings["update"]]
        rows.append(
            [
                title,
                f"{gb_per_s:g}",
                *map(harness.milliseconds, ([download], timings["update"], [upload])),
                harness.milliseconds(timings["pipeline"]),
                "update" if statistics.median(slowest) > download else "download",
                f"{harness.median_ratio(timings['pipeline'], slowest) - 1:+.0%}",
            ]
        )
    return rows


def main() -> None:
    rows = [row for title, shapes in WORKLOADS.items() for row in run(title, shapes, batched=True)]
    rows += run("LoRA, no batched copy", workloads.lora(), batched=False)
    stages = ["download ms", "update ms", "upload ms", "step ms"]
    harness.print_table(["simulated, bf16", "link GB/s", *stages, "slowest", "over it"], rows)


if __name__ == "__main__":
    main()
