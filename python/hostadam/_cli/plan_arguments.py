"""The flags of `hostadam plan`, and the job that they describe."""

import argparse
import math
from typing import NamedTuple

from hostadam._cli import models, quantities, this_machine
from hostadam._placement.job import SHARDINGS, Job, Machine, Model

_DTYPES = ("bfloat16", "float16", "float32")
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "none": "ddp",
    "fsdp2": "fsdp",
}
_BANDWIDTHS = {"host": "the RAM", "link": "the link to each GPU", "gpu": "a GPU's memory"}


class Question(NamedTuple):
    """The job that the user asks about, and where its figures came from."""

    job: Job
    source: models.Found
    measured_rates: list[str]


def _choice(text: str) -> str:
    name = text.lower().replace("-", "").replace("_", "").removeprefix("torch.")
    return _ALIASES.get(name, name)


def _add_the_job(parser: argparse.ArgumentParser) -> None:
    group, count = parser.add_argument_group("the job"), quantities.count
    add, source = group.add_argument, group.add_mutually_exclusive_group(required=True).add_argument
    usual = Job(Model([1], "float32"))
    source(
        "model",
        nargs="?",
        help="a transformers or diffusers model: its Hugging Face name, folder or config.json",
    )
    source("--params", type=count, metavar="N", help="the size of a language model, such as 8B")
    add(
        "--dtype",
        type=_choice,
        choices=_DTYPES,
        help="the dtype in which the job loads the weights (default: the one in the model's "
        "config or else float32, and bfloat16 with --params)",
    )
    add(
        "--tokens",
        type=count,
        default=usual.tokens,
        metavar="N",
        help="the tokens in a micro-batch: the batch size on one GPU times the length of a "
        "sequence (default: %(default)s)",
    )
    add(
        "--micro-batches",
        type=count,
        default=usual.micro_batches,
        metavar="N",
        help="the steps of gradient accumulation (default: %(default)s)",
    )
    add("--lora", type=count, metavar="RANK", help="freezes the model and trains LoRA adapters")
    add(
        "--base-bits",
        type=int,
        choices=range(2, 9),
        metavar="BITS",
        help="the bits to which --lora's frozen model is quantized, such as 4 for QLoRA",
    )
    add(
        "--sharding",
        type=_choice,
        choices=SHARDINGS,
        help="how the job uses several GPUs (default: the better of ddp and fsdp, which is FSDP2)",
    )
    add(
        "--overlap",
        action=argparse.BooleanOptionalAction,
        help="plans only with or only without the flag of this name in `hostadam run`",
    )
    add(
        "--activations",
        type=quantities.memory,
        metavar="SIZE",
        help="the peak of the activations on each GPU (default: estimated from --tokens, with "
        "gradient checkpointing)",
    )
    add(
        "--host-headroom",
        type=quantities.memory,
        metavar="SIZE",
        help="the RAM that the job needs for itself (default: a copy of the trained weights for "
        "saving, and 2GB for each GPU)",
    )


def _add_the_machine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the machine",
        "The plan is for this machine's GPU, and measures the rates here. With --gpu-memory or "
        "--unified-memory, or where there is no GPU, it assumes the rates in brackets.",
    ).add_argument
    add("--gpus", type=quantities.count, default=1, metavar="N", help="how many GPUs (default: 1)")
    for name, description in {
        "gpu": "the memory of each GPU, such as 24GB",
        "host": "the RAM, such as 64GB (default: what is free here now)",
        "unified": "replaces those two where the GPU and the CPU share one memory",
    }.items():
        add(f"--{name}-memory", type=quantities.memory, metavar="SIZE", help=description)
    for name, what in _BANDWIDTHS.items():
        usual = getattr(Machine(), f"{name}_bandwidth") / 1e9
        description = f"the rate that {what} achieves ({usual:g})"
        add(f"--{name}-bandwidth", type=quantities.rate, metavar="GB/S", help=description)
    add(
        "--gpu-tflops",
        type=quantities.teraflops,
        dest="gpu_flops",
        metavar="N",
        help=f"the TFLOPS that a GPU achieves in 16 bits ({Machine().gpu_flops / 1e12:g})",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hostadam plan (MODEL | --params N) [OPTION...]"
    parser.add_argument("--json", action="store_true", help="prints the answer as JSON")
    _add_the_job(parser)
    _add_the_machine(parser)


def _trained(args: argparse.Namespace, source: models.Found) -> Model:
    quantized = f"the weights of {args.model!r} are quantized with {source.quantization}"
    if args.lora:
        if source.quantization and not (args.base_bits or source.bits):
            raise ValueError(f"{quantized}; say with --base-bits to how many bits")
        return source.model.with_lora(args.lora, args.base_bits or source.bits)
    if args.base_bits:
        raise ValueError("--base-bits needs --lora, because quantized weights cannot be trained")
    if source.quantization and not args.dtype:
        raise ValueError(
            f"{quantized}, so they cannot be trained. Give --lora RANK to train adapters on them, "
            "or --dtype bfloat16 to plan for weights that are not quantized"
        )
    return source.model


def _memories(args: argparse.Namespace) -> Machine:
    if (size := args.unified_memory) is not None:
        if (args.gpu_memory, args.host_memory) != (None, None):
            raise ValueError("--unified-memory replaces --gpu-memory and --host-memory")
        return Machine(args.gpus, gpu_memory=size, host_memory=size, is_unified=True)
    if (host := args.host_memory) is None:
        host = this_machine.free_ram(args.gpus).free_bytes
    if args.gpu_memory is not None:
        return Machine(args.gpus, gpu_memory=args.gpu_memory, host_memory=host)
    if this_machine.is_unified():
        return Machine(args.gpus, gpu_memory=host, host_memory=host, is_unified=True)
    return Machine(args.gpus, gpu_memory=this_machine.gpu_memory() or math.inf, host_memory=host)


def _machine(args: argparse.Namespace) -> tuple[Machine, list[str]]:
    """Returns the machine, and the names of the rates that were measured."""
    rates = {name: rate for name in this_machine.RATES if (rate := getattr(args, name))}
    is_here = (args.gpu_memory, args.unified_memory) == (None, None)
    try:
        machine = _memories(args)
        can_measure = is_here and this_machine.gpu_memory() is not None
        measured = [name for name in this_machine.RATES if can_measure and name not in rates]
        rates |= {name: this_machine.RATES[name]() for name in measured}
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"cannot measure this machine's GPU: {cause}. To plan without it, give --gpu-memory"
        ) from None
    return machine._replace(**rates), measured


def read(args: argparse.Namespace) -> Question:
    if args.params:
        source = models.Found(Model.of_size(args.params, args.dtype or "bfloat16"))
    else:
        source = models.read(args.model, args.dtype)
    model = _trained(args, source)
    machine, measured = _machine(args)
    batches, given = (args.tokens, args.micro_batches), (args.activations, args.host_headroom)
    return Question(Job(model, machine, args.sharding or "ddp", *batches, *given), source, measured)
