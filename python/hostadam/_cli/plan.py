"""Finds the most exact and then fastest options that fit a job, and prints the command.

It assumes one machine, one rank per GPU and that every parameter is trained.
"""

import argparse
import dataclasses
import json
import math
import textwrap
from typing import Any

import torch

from hostadam import _options
from hostadam._cli import models, quantities, run
from hostadam._cli.quantities import gib
from hostadam._config import Config
from hostadam._host import memory
from hostadam._host.memory import GIB
from hostadam._placement import cost, search
from hostadam._placement.cost import Cost
from hostadam._placement.job import SHARDINGS, Job, Machine, Model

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
    add("--sharding", type=_choice, choices=SHARDINGS, help="default: ddp or fsdp (FSDP2)")
    usual, count, shown = Job(Model([1], "float32")), quantities.count, "default: %(default)s"
    add("--tokens", type=count, default=usual.tokens, help=f"in a micro-batch; {shown}")
    add("--micro-batches", type=count, default=usual.micro_batches, help=f"in a step; {shown}")
    add("--overlap", action=either, help="default: whichever is better")
    for name in ("host", "link", "gpu"):
        default = f"{getattr(usual.machine, f'{name}_bandwidth') / 1e9:g}GB/s"
        add(f"--{name}-bandwidth", type=quantities.rate, default=default, help=shown)
    flops = f"{usual.machine.gpu_flops / 1e12:g}"
    add("--gpu-tflops", type=quantities.teraflops, default=flops, help=f"achieved; {shown}")
    add("--json", action="store_true")


def _flags(config: Config) -> str:
    values = config.changes()
    if config.gpu_state_bytes:
        values["gpu_state_bytes"] = f"{config.gpu_state_bytes // GIB}GiB"
    # The flags that say when things happen come before those that say how they are stored.
    names = sorted(values, key=lambda name: name not in ("overlap", "offload_gradients"))
    words = (f"{run.flag_for(name)} {values[name]}" for name in names)
    return " ".join(word.removesuffix(" True").replace(" False", " false") for word in words)


def _peers(job: Job, room: search.Room) -> dict[str, Cost]:
    stage = job.zero_stage or (3 if job.sharding == "fsdp" else 2)
    return {
        "fused AdamW on the GPU, fp32 precision": cost.on_the_gpu(job),
        "paged_adamw_8bit, no fp32 weights": cost.paged_8bit(job, room.gpu_bytes),
        f"ZeRO-Offload, stage {stage}": cost.zero_offload(job._replace(sharding=f"zero{stage}")),
    }


def _notes(job: Job, best: Config | None, needs_offload: bool) -> list[str]:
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
        model = Model.of_size(args.params, args.dtype or "bfloat16")
    else:
        model = models.read(args.model, args.dtype)
    rates = args.host_bandwidth, args.link_bandwidth, args.gpu_bandwidth, args.gpu_tflops
    machine = Machine(args.gpus, *rates)
    job = Job(model, machine, tokens=args.tokens, micro_batches=args.micro_batches)
    gpu_memory, host_memory = args.gpu_memory, args.host_memory
    if gpu_memory is None and torch.cuda.is_available():
        gpu_memory = torch.cuda.get_device_properties(0).total_memory
    if host_memory is None:
        host_memory = min(room.free_bytes for room in memory.rooms() if room.is_shared)
    activations = (gpu_memory or 0) // 4 if args.activations is None else args.activations
    host_headroom = args.host_headroom
    if host_headroom is None:
        host_headroom = job.width * model.params + machine.gpus * _PROCESS_BYTES
    usable = math.inf if gpu_memory is None else gpu_memory - _CONTEXT_BYTES
    room = search.Room(usable - activations, max(host_memory - host_headroom, 0))

    def row(name: str, price: Cost, **more: Any) -> dict[str, Any]:
        short = room.short_of(price)
        left = None if gpu_memory is None else max(usable - price.gpu_bytes, 0)
        verdict = {"activation_bytes": left, "fits": not short, "short_of": short}
        speed = machine.gpus * job.tokens * job.micro_batches / price.step_seconds
        return {"name": name, **more, **price._asdict(), "tokens_per_second": speed, **verdict}

    shardings = [args.sharding] if args.sharding else ["ddp", "fsdp"][: min(machine.gpus, 2)]
    overlaps = [True, False] if args.overlap is None else [args.overlap]
    jobs = [job._replace(sharding=name) for name in shardings]
    shown = search.alternatives(search.ranked(jobs, room, overlaps), room)
    best = next((one.config for one in shown if not room.short_of(one.cost)), None)
    options = [
        row(
            f"{sharding}: " * (len(shardings) > 1) + (_flags(config) or "no flags"),
            price,
            sharding=sharding,
            **{**dataclasses.asdict(config), "offload_gradients": config.offloads_gradients},
        )
        for sharding, config, price in shown
    ]
    peers = [row(*peer) for peer in _peers(job._replace(sharding=shown[0].sharding), room).items()]
    return {
        "params": model.params,
        "dtype": model.dtype,
        "largest_tensor": model.largest,
        "is_tied": model.is_tied,
        **machine._asdict(),
        "tokens": job.tokens,
        "micro_batches": job.micro_batches,
        "gpu_memory": gpu_memory,
        "host_memory": host_memory,
        "gpu_headroom": gpu_memory and activations + _CONTEXT_BYTES,
        "host_headroom": host_headroom,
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
    print(f"The best configuration that fits{sharded}:\n\n    {result['command']}\n")
    left = best["activation_bytes"]
    _print_paragraph(
        f"It takes {gib(best['host_bytes'])} GiB of host memory and {gib(best['gpu_bytes'])} GiB "
        "of each GPU"
        + ("." if left is None else f", and leaves {gib(left)} GiB for activations.")
        + f" A step takes about {best['step_seconds']:.1f} s, which is "
        f"{best['tokens_per_second']:,.0f} tokens a second."
    )


def _print_table(result: dict[str, Any]) -> None:
    lines = [("GPU GiB", "left", "host GiB", "step s", "fits", "")]
    for option in (*result["options"], *result["peers"]):
        left = option["activation_bytes"]
        sizes = (
            gib(option["gpu_bytes"]),
            "" if left is None else gib(left),
            gib(option["host_bytes"]),
        )
        verdict = "yes" if option["fits"] else f"no: {', '.join(option['short_of'])}"
        verdict += ", chosen" * (option is result["best"])
        lines.append((*sizes, f"{option['step_seconds']:.2f}", verdict, option["name"]))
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
        f"{_options.shortened(result['params'])} {result['dtype']} parameters, "
        f"with {result['micro_batches']} x {result['tokens']:,} tokens a step on "
        f"{'each of ' * (result['gpus'] > 1)}"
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
        f"saving the model. {on_gpus} Times are estimates of a whole step with "
        f"gradient checkpointing, for {result['gpu_flops'] / 1e12:g} TFLOPS, "
        f"{result['host_bandwidth'] / 1e9:g} GB/s of RAM and {result['link_bandwidth'] / 1e9:g} "
        "GB/s a link. They leave out the communication between GPUs."
    )
    print("\n\n".join(textwrap.fill(note, 100) for note in result["notes"]))
