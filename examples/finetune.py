"""Trains a language model with hostadam.AdamW on the text of Python's own help pages."""

import argparse
import resource
import statistics
import time

import torch
from torch import Tensor, nn
from tqdm import trange

import hostadam
from help_text import CONTEXT, causal_lm, tokens_for
from small_gpt import GPT, loss_of


def from_scratch() -> tuple[nn.Module, Tensor]:
    return GPT(vocabulary=256, context=CONTEXT, width=192, layers=4), tokens_for(None)


def pretrained(name: str) -> tuple[nn.Module, Tensor]:
    return causal_lm(name), tokens_for(name)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or folder; default: a small new GPT")
    parser.add_argument("--steps", type=positive, help="default: 300, or 50 with --model")
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--lr", type=float, help="default: 2e-3, or 1e-4 with --model")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=["bfloat16", "float32"],
        default="bfloat16" if torch.cuda.is_available() else "float32",
        help="default: bfloat16 on a GPU, and float32 on the CPU, where bfloat16 can be very slow",
    )
    parser.add_argument("--overlap", action="store_true", help="hide the update behind forward")
    args = parser.parse_args()
    steps, lr = (50, 1e-4) if args.model else (300, 2e-3)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        model, tokens = pretrained(args.model) if args.model else from_scratch()
    except (OSError, ValueError) as error:
        parser.error(f"cannot load --model {args.model}: {error}")
    model.to(device, getattr(torch, args.dtype)).train()
    windows = tokens.unfold(0, CONTEXT + 1, 1)

    optimizer = hostadam.AdamW(
        model.parameters(), lr=lr if args.lr is None else args.lr, max_grad_norm=1.0
    )

    if args.overlap:
        optimizer.overlap(model)

    losses, step_seconds = [], []
    for _ in (progress := trange(args.steps or steps, desc=f"training on {device}")):
        batch = windows[torch.randint(len(windows), (args.batch_size,))].to(device)
        loss = loss_of(model, batch)
        loss.backward()
        losses.append(loss.item())  # Waits for the GPU, so that only the step is timed.
        start = time.perf_counter()
        optimizer.step()
        step_seconds.append(time.perf_counter() - start)
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    count = sum(p.numel() for p in model.parameters())
    host_bytes = optimizer.stats()["host_bytes"]
    state_bytes = host_bytes["total"] - host_bytes["staging"]
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    place = f"{device} ({torch.cuda.get_device_name()})" if device.type == "cuda" else device
    print(f"model        {count / 1e6:.1f}M parameters, {args.dtype}, on {place}")
    print(f"loss         {losses[0]:.3f} -> {statistics.mean(losses[-10:]):.3f}")
    print(f"step time    {statistics.median(step_seconds) * 1e3:.2f} ms")
    print(
        f"state        {state_bytes / 2**20:.0f} MiB ({state_bytes / count:.1f} bytes a parameter)"
    )
    print(f"host memory  {peak_bytes / 2**20:.0f} MiB at its peak")
    if device.type == "cuda":
        print(f"GPU memory   {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB at its peak")


if __name__ == "__main__":
    main()
