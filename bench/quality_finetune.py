"""Fine-tunes distilgpt2 in bf16 with each format, beside torch's AdamW in fp32 and in bf16.

Runs with one seed see the same batches, so each is compared with the run of its own seed that
has a bf16 model and fp32 master weights, as mixed-precision trainers do.
"""

import harness  # isort: skip

import argparse
import copy
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

import hostadam

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from help_text import tokens_for

MODEL = "distilbert/distilgpt2"
SETTINGS: dict[str, Any] = {"lr": 2e-5, "betas": (0.9, 0.999), "weight_decay": 0.01}
SEEDS = (0, 1, 2)
BATCH, CONTEXT, HELD_OUT_WINDOWS = 4, 24, 128
REFERENCE, PLAIN = "torch's AdamW, fp32 master weights", "torch's AdamW, all in bf16"
WIDE = "torch's AdamW, all in fp32"
SUMMED = {"offload_gradients": True, "accumulation_dtype": "bfloat16"}
FORMATS: dict[str, dict[str, Any]] = {
    "hostadam's defaults": {},
    "bfloat16 state": {"state_dtype": "bfloat16"},
    "int8 state": {"state_dtype": "int8"},
    "24-bit weights": {"weight_bits": 24},
    "16-bit weights": {"weight_bits": 16},
    "bfloat16 sum": SUMMED,
    "int8 state, bfloat16 sum, 16-bit weights": {
        "state_dtype": "int8",
        "weight_bits": 16,
        **SUMMED,
    },
}
NAMES = (WIDE, REFERENCE, PLAIN, *FORMATS)


class Task:
    """The vocabulary is cut to the tokens of the text, which halves the work of a step."""

    def __init__(self) -> None:
        used, tokens = tokens_for(MODEL).unique(return_inverse=True)
        self.model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
        self.model.wte = nn.Embedding.from_pretrained(self.model.wte.weight[used], freeze=False)
        windows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
        order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
        self.held_out = windows[order[:HELD_OUT_WINDOWS]]
        self.windows = windows[order[HELD_OUT_WINDOWS:]]

    def held_out_loss(self, model: nn.Module) -> float:
        """It scores the model's weights, which are what a run saves, in fp32 arithmetic."""
        with torch.no_grad():
            return loss_of(copy.deepcopy(model).float(), self.held_out).item()


def loss_of(model: Any, windows: Tensor) -> Tensor:
    """GPT-2's logits lie near -100, where bf16 has no fraction to speak of, so they are fp32."""
    hidden = model(windows[:, :-1], use_cache=False).last_hidden_state
    logits = hidden.float() @ model.wte.weight.float().T
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def optimizer_for(name: str, params: list[Tensor], seed: int) -> tuple[Any, Callable[[], object]]:
    """Returns the optimizer, and the function that makes a step with it."""
    optimizer: torch.optim.Optimizer
    if name in FORMATS:
        optimizer = hostadam.AdamW(params, seed=seed, num_threads=1, **FORMATS[name], **SETTINGS)
        return optimizer, optimizer.step
    if name in (WIDE, PLAIN):
        optimizer = torch.optim.AdamW(params, fused=True, **SETTINGS)
        return optimizer, optimizer.step
    masters = [param.detach().float() for param in params]
    for master in masters:
        master.grad = torch.zeros_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True, **SETTINGS)

    @torch.no_grad()
    def step() -> None:
        for master, param in zip(masters, params, strict=True):
            assert master.grad is not None
            assert param.grad is not None
            master.grad.copy_(param.grad)
        optimizer.step()
        for master, param in zip(masters, params, strict=True):
            param.copy_(master)

    return optimizer, step


def train(task: Task, steps: int, name: str, seed: int) -> float:
    model = copy.deepcopy(task.model).to(torch.float32 if name == WIDE else torch.bfloat16)
    optimizer, step = optimizer_for(name, list(model.parameters()), seed)
    micro_batches = BATCH if "accumulation_dtype" in FORMATS.get(name, {}) else 1
    order = torch.randperm(len(task.windows), generator=torch.Generator().manual_seed(seed))
    for number in range(steps):
        batch = task.windows[order.roll(-number * BATCH)[:BATCH]]
        for part in batch.chunk(micro_batches):
            torch.autograd.backward(loss_of(model, part) / micro_batches)
        warm_up, decay = 20 * (number + 1) / steps, 1 - number / steps
        optimizer.param_groups[0]["lr"] = SETTINGS["lr"] * min(warm_up, decay)
        step()
        model.zero_grad()
    return task.held_out_loss(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=180)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="ROW")
    parser.add_argument("--results", type=Path, help="keeps finished runs, which are not repeated")
    args = parser.parse_args()
    torch.set_num_threads(1)
    task = Task()
    is_resumed = args.results and args.results.exists()
    losses: dict[str, list[float]] = json.loads(args.results.read_text()) if is_resumed else {}
    for index, seed in enumerate(SEEDS):
        for name in dict.fromkeys((REFERENCE, *args.only)):
            if len(losses.setdefault(name, [])) == index:
                losses[name].append(train(task, args.steps, name, seed))
                if args.results:
                    args.results.write_text(json.dumps(losses))

    print(f"Held-out loss before training: {task.held_out_loss(task.model):.4f}\n")
    rows = []
    for name in filter({REFERENCE, *args.only}.__contains__, NAMES):
        excess = [a - b for a, b in zip(losses[name], losses[REFERENCE], strict=True)]
        by_seed = "" if name == REFERENCE else ", ".join(f"{each:+.4f}" for each in excess)
        rows.append([name, f"{statistics.mean(losses[name]):.4f}", by_seed])
    harness.print_table(
        ["Optimizer", "Mean held-out loss", "Above fp32 master weights, by seed"], rows
    )


if __name__ == "__main__":
    main()
