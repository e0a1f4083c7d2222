"""Times saving and loading GPT-2's optimizer state beside torch's AdamW, through a file."""

import harness  # isort: skip

import functools
import tempfile
from pathlib import Path

import torch

import hostadam
import peers
import workloads


def save(optimizer: torch.optim.Optimizer, file: Path) -> None:
    torch.save(optimizer.state_dict(), file)


def load(optimizer: torch.optim.Optimizer, file: Path) -> None:
    optimizer.load_state_dict(torch.load(file))


def resume(optimizer: torch.optim.Optimizer, file: Path) -> None:
    load(optimizer, file)
    optimizer.step()


def resume_with_mmap(optimizer: torch.optim.Optimizer, file: Path) -> None:
    optimizer.load_state_dict(torch.load(file, mmap=True))
    optimizer.step()


def ratios() -> dict[str, float]:
    """torch's time over hostadam's. The weights are fp32, so that the two hold the same bytes."""
    params = workloads.random_parameters(workloads.gpt2(), torch.float32)
    optimizers = {
        "hostadam": hostadam.AdamW(params),
        "torch": peers.OPTIMIZERS["torch fused"](params),
    }
    for optimizer in optimizers.values():
        optimizer.step()
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for action in (save, load, resume, resume_with_mmap):
            contenders = {
                name: functools.partial(action, optimizer, Path(folder, name))
                for name, optimizer in optimizers.items()
            }
            timings = harness.interleave(contenders, rounds=7)
            found[action.__name__.replace("_", " ")] = harness.median_ratio(
                timings["torch"], timings["hostadam"]
            )
    return found


if __name__ == "__main__":
    rows = [[name, f"{ratio:.2f}x"] for name, ratio in ratios().items()]
    harness.print_table(["", "torch's time / hostadam's"], rows)
