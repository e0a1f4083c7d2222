"""Sizes a job's GPU and host memory before it starts.

It assumes one machine, one rank per GPU and that every parameter is trained.
"""

import argparse
import json
from typing import Any

import torch

from hostadam._cli import quantities, sizing
from hostadam._host import memory

NOT_COUNTED = (
    "Activations are not counted, nor are communication buffers, the layers that sharding gathers, "
    "or what each process needs for Python, CUDA and loading the model."
)
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _choice(text: str) -> str:
    name = text.lower().replace("-", "").replace("_", "")
    return {**_DTYPE_ALIASES, "none": "ddp", "fsdp2": "fsdp"}.get(name, name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "model", nargs="?", help="a Hugging Face name or folder; no weights are read"
    )
    source.add_argument("--params", type=quantities.count, help="such as 7B or 350M")
    parser.add_argument("--dtype", type=_choice, choices=sizing.WEIGHT_BYTES, default="bfloat16")
    parser.add_argument("--gpus", type=quantities.count, default=1)
    parser.add_argument("--gpu-memory", type=quantities.size, help="of each GPU, such as 40GB")
    parser.add_argument("--host-memory", type=quantities.size, help="default: what is free here")
    parser.add_argument(
        "--sharding", type=_choice, choices=sizing.SHARDINGS, default="ddp", help="fsdp is FSDP2"
    )
    parser.add_argument("--accumulate", action="store_true", help="several micro-batches a step")
    parser.add_argument("--overlap", action="store_true", help="with opt.overlap(model)")
    parser.add_argument("--json", action="store_true")


def count_parameters(name: str) -> int:
    """Builds the model on the meta device, so that tied weights count once."""
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            model = (
                named(config) if named else transformers.AutoModelForCausalLM.from_config(config)
            )
    except Exception as error:  # transformers has no common base for its errors.
        raise ValueError(f"cannot read the model {name!r}; --params needs none: {error}") from None
    return sum(param.numel() for param in model.parameters())


def plan(args: argparse.Namespace) -> dict[str, Any]:
    params = args.params or count_parameters(args.model)
    job = sizing.Job(params, args.dtype, args.gpus, args.sharding, args.accumulate, args.overlap)
    host_memory = args.host_memory or min(r.free_bytes for r in memory.rooms() if r.is_shared)
    options = []
    for option in sizing.options(job):
        short = ["GPU"] if args.gpu_memory and option.gpu_bytes > args.gpu_memory else []
        short += ["host"] if option.host_bytes > host_memory else []
        options.append({**option._asdict(), "fits": not short, "short_of": short})
    return {
        **job._asdict(),
        "gpu_memory": args.gpu_memory,
        "host_memory": host_memory,
        "options": options,
        "use": next((o["use"] for o in options if o["fits"] and o["use"]), None),
        "note": NOT_COUNTED,
    }


def main(args: argparse.Namespace) -> None:
    result = plan(args)
    if args.json:
        print(json.dumps(result, indent=2))
        return

    def gb(nbytes: int) -> str:
        return f"{nbytes / 1e9:.1f} GB"

    gpu_memory = gb(args.gpu_memory) if args.gpu_memory else "GPUs of any size"
    print(
        f"{result['params'] / 1e9:.3g}B {args.dtype} parameters, {args.sharding}, "
        f"{args.gpus} x {gpu_memory}, {gb(result['host_memory'])} of host memory\n"
    )
    print(f"{'':32}{'each GPU':>10}{'host':>11}  fits")
    for option in result["options"]:
        verdict = "yes" if option["fits"] else f"no: {' and '.join(option['short_of'])}"
        gpu, host = gb(option["gpu_bytes"]), gb(option["host_bytes"])
        print(f"{option['name']:32}{gpu:>10}{host:>11}  {verdict}")
    advice = result["use"] or "more memory, more GPUs, more sharding or fewer trained parameters"
    print(f"\nUse: {advice}\n{NOT_COUNTED}")
