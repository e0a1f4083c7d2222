"""How near the CUDA pipeline comes to its slowest stage, on the SIMULATED GPU."""

import harness  # isort: skip
from simulation import COSTS, simulated_gpu  # isort: skip

import functools
import statistics

import torch

import hostadam
import workloads

LINKS_GB_PER_S = (6.0, 12.0, 25.0)
WORKLOADS = {"GPT-2": workloads.gpt2(), "LoRA, 448 of 32k": workloads.lora()}


def step_on_link(optimizer: hostadam.AdamW, gb_per_s: float, batched: bool) -> None:
    simulated_gpu.configure(
        link_gb_per_s=gb_per_s, timing_only=True, refuse_batches=not batched, **COSTS
    )
    optimizer.step()


def run(title: str, shapes: workloads.Shapes, batched: bool) -> list[list[str]]:
    on_host = workloads.random_parameters(shapes, torch.bfloat16)
    on_device = workloads.with_grads(
        [p.detach().cuda() for p in on_host],
        [p.grad.cuda() for p in on_host if p.grad is not None],
    )
    in_place, piped = hostadam.AdamW(on_host), hostadam.AdamW(on_device)
    simulated_gpu.configure(refuse_batches=not batched)
    in_place.step()
    piped.step()
    if not all(torch.equal(a, b.cpu()) for a, b in zip(on_host, on_device, strict=True)):
        raise AssertionError("the pipeline and the in-place update disagree")

    rows = []
    for gb_per_s in LINKS_GB_PER_S:
        step = functools.partial(step_on_link, piped, gb_per_s, batched)
        timings = harness.interleave({"update": in_place.step, "pipeline": step}, rounds=21)
        counts = simulated_gpu.counts()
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
