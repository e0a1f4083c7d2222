"""Measures the rates of this machine's GPU, and prints them beside those of the timed cards."""

import harness  # isort: skip

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from hostadam._cli import this_machine

CARDS = json.loads((Path(__file__).parents[1] / "tests/simulated_gpu/cards.json").read_text())
SIDE, REPEATS, RAM_BYTES = 8192, 8, 2 << 30


def seconds_of(work: Callable[[], object]) -> float:
    def repeat() -> None:
        for _ in range(REPEATS):
            work()
        torch.cuda.synchronize()

    return statistics.median(harness.interleave({"": repeat}, rounds=3)[""]) / REPEATS


def table() -> list[list[str]]:
    square, other = torch.randn(2, SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    heads, nbytes = square.view(1, 64, SIDE, 128), square.nbytes
    down, up = (torch.ones_like(square, device="cpu").pin_memory() for _ in range(2))
    stream = torch.cuda.Stream()
    # This is larger than any CPU's caches.
    in_ram = torch.ones(RAM_BYTES // 4)

    def both_ways() -> None:
        down.copy_(square, non_blocking=True)
        with torch.cuda.stream(stream):
            other.copy_(up, non_blocking=True)

    # Each has the key of the rate that the simulator assumes, the amount of work, and the work.
    works: dict[str, tuple[str, float, Callable[[], object]]] = {
        "TFLOPS, a large product": ("tflops", 2e-12 * SIDE**3, lambda: square @ other),
        "TFLOPS, 512 rows": ("tflops", 2e-12 * 512 * SIDE**2, lambda: square[:512] @ other),
        "TFLOPS, attention": (
            "tflops",
            2e-12 * SIDE**3,
            lambda: attention(heads, heads, heads, is_causal=True),
        ),
        "GB/s, GPU memory": ("memory_gb_per_s", 3e-9 * nbytes, lambda: square + other),
        "GB/s, down": ("link_gb_per_s", 1e-9 * nbytes, lambda: down.copy_(square, True)),
        "GB/s, up": ("link_gb_per_s", 1e-9 * nbytes, lambda: other.copy_(up, True)),
        "GB/s, each way at once": ("link_gb_per_s", 1e-9 * nbytes, both_ways),
        "GB/s, RAM": ("ram_gb_per_s", 2e-9 * RAM_BYTES, in_ram.neg_),
    }
    rows = [
        [name, f"{amount / seconds_of(work):.0f}", *(str(card[key]) for card in CARDS.values())]
        for name, (key, amount, work) in works.items()
    ]
    return [["Rate", torch.cuda.get_device_name(), *(f"timed {name}" for name in CARDS)], *rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    header, *rows = found = table()
    if args.json:
        # estimates.py thus checks the quick measurement that `hostadam plan` makes.
        machine = {name: measure() for name, measure in this_machine.RATES.items()}
        args.json.write_text(json.dumps({"tables": [found], "machine": machine}))
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
