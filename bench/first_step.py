"""Times construction plus the first step, for GPT-2's tensors in bf16, beside the peers."""

import harness  # isort: skip

import functools

import torch
from torch import Tensor

import hostadam
import peers
import workloads


def start(name: str, params: list[Tensor], keep: list[object]) -> None:
    if name == "hostadam":
        ours = hostadam.AdamW(params, num_threads=torch.get_num_threads(), **peers.SETTINGS)
        ours.step()
        keep.append(ours)
    else:
        recipe = peers.Recipe(params, max_norm=None)
        peer = peers.OPTIMIZERS[name](recipe.masters)
        recipe.step(peer)
        keep.append((recipe, peer))


def recycle(keep: list[object]) -> None:
    """Leaves free pages that were in use just now. A virtual machine hands idle ones back to its
    host, and the next to touch them would be charged for that."""
    keep.clear()
    torch.ones(1 << 30)


def main() -> None:
    names = ["hostadam", *peers.OPTIMIZERS]
    params = {name: workloads.random_parameters(workloads.gpt2(), torch.bfloat16) for name in names}
    keep: list[object] = []
    contenders = {name: functools.partial(start, name, params[name], keep) for name in names}
    for name, contender in contenders.items():
        contender()
        torch.testing.assert_close(params[name], params["hostadam"])

    timings = harness.interleave(contenders, rounds=15, before=lambda _: recycle(keep))
    rows = [
        [name, harness.milliseconds(t), f"{harness.median_ratio(t, timings['hostadam']):.2f}x"]
        for name, t in timings.items()
    ]
    harness.print_table(["construction and first step", "ms", "time / hostadam's"], rows)


if __name__ == "__main__":
    main()
