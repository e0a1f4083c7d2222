"""Steps 2B bf16 parameters with bfloat16 state beside 200M. It needs 23 GB of host memory."""

import harness  # isort: skip

import statistics

import torch

import hostadam
import workloads

TENSOR = (10_000, 2_000)


def main() -> None:
    large = workloads.random_parameters([TENSOR] * 100, torch.bfloat16)
    grads = [p.grad for p in large[:10] if p.grad is not None]
    small = workloads.with_grads([p.detach().clone() for p in large[:10]], grads)
    models = {"200M": small, "2B": large}
    steps = {name: hostadam.AdamW(ps, state_dtype="bfloat16").step for name, ps in models.items()}
    timings = harness.interleave(steps, rounds=15)
    if not all(map(torch.equal, small, large)):
        raise AssertionError("the same tensors ended differently in the two models")

    each = {n: [t / sum(p.numel() for p in models[n]) for t in timings[n]] for n in models}
    rows = [
        [name, f"{statistics.median(t) * 1e9:.3f}", f"{harness.median_ratio(t, each['200M']):.2f}x"]
        for name, t in each.items()
    ]
    harness.print_table(["parameters", "ns a parameter", "over 200M's"], rows)


if __name__ == "__main__":
    main()
