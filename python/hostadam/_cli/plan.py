"""Finds the most exact options with which a job fits its machine, and prints the command.

It assumes one machine, one rank per GPU and that every parameter is trained.
"""

import argparse
import json
import math
import textwrap
from typing import Any

import torch

from hostadam._cli import models, quantities, search, sizing
from hostadam._cli.quantities import GIB, gib
from hostadam._cli.sizing import Choice, Cost, Job
from hostadam._host import memory

_DTYPES = ("bfloat16", "float16", "float32")
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "none": "ddp",
    "fsdp2": "fsdp",
}
# These are kept free for each process: its CUDA context, and its Python, libraries and data.
_CONTEXT_BYTES, _PROCESS_BYTES = GIB, 2 * GIB
_SHARDED_BY = {
    "ddp": "DDP",
    "fsdp": "FSDP2",
    **{f"zero{stage}": f'ZeRO-{stage} and "offload_optimizer"' for stage in (1, 2, 3)},
}
_FP32_WEIGHTS = (
    "Under `bf16: true` many trainers still hold the weights in fp32, which doubles their GPU "
    "memory. Load the model in bfloat16 (LLaMA-Factory: `pure_bf16: true`; TRL: `dtype: bfloat16`)"
)
_16_BIT_WEIGHTS = (
    "--weight-bits 16 is the least exact format: it adds noise to the weights at every step, and "
    "has been tried only in a short fine-tune. See Quality in docs/memory.md."
)


def _choice(text: str) -> str:
    name = text.lower().replace("-", "").replace("_", "").removeprefix("torch.")
    return _ALIASES.get(name, name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="a Hugging Face name, a folder or a config.json")
    source.add_argument("--params", type=quantities.count, help="such as 7B or 350M")
    add, size, either = parser.add_argument, quantities.memory, argparse.BooleanOptionalAction
    add("--dtype", type=_choice, choices=_DTYPES, help="default: the config's, or bfloat16")
    add("--gpus", type=quantities.count, default=1)
    add("--gpu-memory", type=size, help="of each GPU, such as 24GB; default: that of the GPU here")
    add("--host-memory", type=size, help="default: what is free here")
    add("--activations", type=size, help="to keep free on each GPU; default: a quarter of it")
    add("--host-headroom", type=size, help="default: a copy of the weights, and 2 GiB a rank")
    add("--sharding", type=_choice, choices=sizing.SHARDINGS, help="default: ddp or fsdp (FSDP2)")
    add("--accumulate", action=either, default=True, help="several micro-batches a step")
    add("--overlap", action=either, help="default: whichever is better")
    add("--host-bandwidth", type=quantities.rate, default="60GB/s", help="default: %(default)s")
    add("--link-bandwidth", type=quantities.rate, default="25GB/s", help="default: %(default)s")
    add("--json", action="store_true")


def _flags(choice: Choice) -> str:
    values = {**choice._asdict(), "gpu_state_bytes": f"{choice.gpu_state_bytes // GIB}GiB"}
    return " ".join(
        f"--{name.replace('_', '-')} {value}".removesuffix(" True")
        for name, value in values.items()
        if name != "sharding" and getattr(choice, name) != getattr(Choice(), name)
    )


def _peers(job: Job, sharding: str, room: search.Room) -> dict[str, Cost]:
    stage = sizing.zero_stage(sharding) or (3 if sharding == "fsdp" else 2)
    return {
        "fused AdamW on the GPU, fp32 precision": sizing.on_the_gpu(job, sharding),
        "paged_adamw_8bit, no fp32 weights": sizing.paged_8bit(job, room.gpu_bytes),
        f"ZeRO-Offload, stage {stage}": sizing.zero_offload(job, f"zero{stage}"),
    }


def _notes(job: Job, best: Choice | None, needs_offload: bool) -> list[str]:
    notes = [] if needs_offload else ["Fused AdamW fits on the GPU too, so offload is optional."]
    if best is not None and best.weight_bits == 16:
        notes.append(_16_BIT_WEIGHTS)
    if job.model.dtype == "float32":
        notes.append("The weights count as float32. If you load them in bf16, add --dtype bf16.")
    else:
        notes.append(f"{_FP32_WEIGHTS}, or plan with --dtype float32.")
    return notes


def plan(args: argparse.Namespace) -> dict[str, Any]:
    if args.params:
        model = models.of_size(args.params, args.dtype or "bfloat16")
    else:
        model = models.read(args.model, args.dtype)
    job = Job(model, args.gpus, args.accumulate, args.host_bandwidth, args.link_bandwidth)
    gpu_memory, host_memory = args.gpu_memory, args.host_memory
    if gpu_memory is None and torch.cuda.is_available():
        gpu_memory = torch.cuda.get_device_properties(0).total_memory
    if host_memory is None:
        host_memory = min(room.free_bytes for room in memory.rooms() if room.is_shared)
    activations = (gpu_memory or 0) // 4 if args.activations is None else args.activations
    host_headroom = args.host_headroom
    if host_headroom is None:
        host_headroom = job.width * model.params + job.gpus * _PROCESS_BYTES
    usable = math.inf if gpu_memory is None else gpu_memory - _CONTEXT_BYTES
    room = search.Room(usable - activations, max(host_memory - host_headroom, 0))

    def row(name: str, cost: Cost, **more: Any) -> dict[str, Any]:
        short = room.short_of(cost)
        left = None if gpu_memory is None else max(usable - cost.gpu_bytes, 0)
        verdict = {"activation_bytes": left, "fits": not short, "short_of": short}
        return {"name": name, **more, **cost._asdict(), **verdict}

    shardings = [args.sharding] if args.sharding else ["ddp", "fsdp"][: min(job.gpus, 2)]
    overlaps = [True, False] if args.overlap is None else [args.overlap]
    shown = search.alternatives(search.ranked(job, room, shardings, overlaps), room)
    best = next((choice for choice, cost in shown if not room.short_of(cost)), None)
    prefixes = {name: f"{name}: " * (len(shardings) > 1) for name in shardings}
    options = [
        row(prefixes[choice.sharding] + (_flags(choice) or "no flags"), cost, **choice._asdict())
        for choice, cost in shown
    ]
    peers = [row(*peer) for peer in _peers(job, shown[0].choice.sharding, room).items()]
    return {
        "params": model.params,
        "dtype": model.dtype,
        "largest_tensor": model.largest,
        "is_tied": model.is_tied,
        "gpus": job.gpus,
        "accumulates": job.accumulates,
        "gpu_memory": gpu_memory,
        "host_memory": host_memory,
        "gpu_headroom": gpu_memory and activations + _CONTEXT_BYTES,
        "host_headroom": host_headroom,
        "host_bandwidth": job.host_bandwidth,
        "link_bandwidth": job.link_bandwidth,
        "command": best and " ".join(["hostadam run", *_flags(best).split(), "-- COMMAND"]),
        "best": next((option for option in options if option["fits"]), None),
        "options": options,
        "peers": peers,
        "notes": _notes(job, best, not peers[0]["fits"] or gpu_memory is None),
    }


def _print_paragraph(text: str) -> None:
    print(textwrap.fill(text, 100), end="\n\n")


def _print_answer(result: dict[str, Any]) -> None:
    if (best := result["best"]) is None:
        short = min((option["short_of"] for option in result["options"]), key=len)
        _print_paragraph(
            f"Nothing fits: the job is short of {' and '.join(short)} memory. It needs more of "
            "that, less headroom (--activations, --host-headroom) or fewer trained parameters."
        )
        return
    is_plain = (best["sharding"], result["gpus"]) == ("ddp", 1)
    sharded = "" if is_plain else f", for a job with {_SHARDED_BY[best['sharding']]}"
    print(f"The most exact configuration that fits{sharded}:\n\n    {result['command']}\n")
    left = best["activation_bytes"]
    _print_paragraph(
        f"It takes {gib(best['host_bytes'])} GiB of host memory and {gib(best['gpu_bytes'])} GiB "
        "of each GPU" + ("." if left is None else f", and leaves {gib(left)} GiB for activations.")
    )


def _print_table(result: dict[str, Any]) -> None:
    lines = [("GPU GiB", "left", "host GiB", "update s", "fits", "")]
    for option in (*result["options"], *result["peers"]):
        left = option["activation_bytes"]
        sizes = (
            gib(option["gpu_bytes"]),
            "" if left is None else gib(left),
            gib(option["host_bytes"]),
        )
        verdict = "yes" if option["fits"] else f"no: {', '.join(option['short_of'])}"
        verdict += ", chosen" * (option is result["best"])
        lines.append((*sizes, f"{option['update_seconds']:.2f}", verdict, option["name"]))
    for *figures, verdict, name in lines:
        print(*(figure.rjust(8) for figure in figures), "", f"{verdict:14}{name}".rstrip())
    print()


def main(args: argparse.Namespace) -> None:
    result = plan(args)
    if args.json:
        print(json.dumps(result, indent=2))
        return
    card = "any size" if result["gpu_memory"] is None else f"{gib(result['gpu_memory'])} GiB"
    _print_paragraph(
        f"{quantities.short_count(result['params'])} {result['dtype']} parameters, "
        f"{'with' if result['accumulates'] else 'without'} gradient accumulation, on "
        f"{result['gpus']} GPU{'s' * (result['gpus'] > 1)} of {card} and "
        f"{gib(result['host_memory'])} GiB of host memory."
    )
    _print_answer(result)
    _print_table(result)
    on_gpus = "Activations are not counted; give --gpu-memory to leave room for them."
    if result["gpu_headroom"]:
        on_gpus = (
            f"On each GPU, {gib(result['gpu_headroom'])} GiB stay free: {gib(_CONTEXT_BYTES)} for "
            "CUDA, and the rest for activations, communication buffers and gathered layers."
        )
    _print_paragraph(
        f"On the host, {gib(result['host_headroom'])} GiB stay free for the processes and for "
        f"saving the model. {on_gpus} Times are estimates for "
        f"{result['host_bandwidth'] / 1e9:g} GB/s of RAM and {result['link_bandwidth'] / 1e9:g} "
        "GB/s a link; overlap hides the update behind the next forward."
    )
    print("\n\n".join(textwrap.fill(note, 100) for note in result["notes"]))
