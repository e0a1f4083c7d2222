"""Says whether a job fits, how long its step takes, and which flags it needs.

It loads no weights. Of the most exact formats that fit, it chooses the fastest configuration.
"""

import argparse
import dataclasses
import json
import math
from typing import Any

from hostadam import _options
from hostadam._cli import plan_arguments, plan_text, run
from hostadam._cli.plan_arguments import Question
from hostadam._cli.quantities import gib
from hostadam._config import Config
from hostadam._placement import cost, fit, search
from hostadam._placement.cost import Cost
from hostadam._placement.job import Job
from hostadam._placement.search import Candidate

Row = dict[str, Any]

add_arguments = plan_arguments.add_arguments

_FUSED, _PAGED = "fused AdamW on the GPU, fp32 weights", "paged_adamw_8bit"


def _flags(config: Config) -> str:
    words = (f"{run.flag_for(name)} {value}" for name, value in config.changes().items())
    return " ".join(word.removesuffix(" True") for word in words)


def _row(name: str, job: Job, price: Cost, **more: Any) -> Row:
    short = fit.short_of(job, price.gpu_bytes, price.host_bytes)
    speed = job.machine.gpus * job.tokens * job.micro_batches / price.step_seconds
    verdict = {"tokens_per_second": speed, "fits": not short, "short_of": short}
    return {"name": name, **more, **price._asdict(), **verdict}


def _peers(job: Job) -> list[Row]:
    stage = job.zero_stage or (3 if job.sharding == "fsdp" else 2)
    zero = job._replace(sharding=f"zero{stage}")
    return [
        _row(_FUSED, job, cost.on_the_gpu(job)),
        _row(_PAGED, job, cost.paged_8bit(job)),
        _row(f"ZeRO-Offload, stage {stage}", job, cost.zero_offload(zero)),
    ]


def _when_the_weights_do_not_fit(job: Job) -> str:
    frozen, remedies = job.model.frozen, []
    if job.model.network.dtype == "float32":
        remedies.append("load them in bfloat16 (--dtype bfloat16)")
    if not (frozen and frozen.bits):
        remedies.append(f"use QLoRA ({'' if frozen else '--lora 16 '}--base-bits 4)")
    remedies.append("shard them over more GPUs (--gpus, --sharding fsdp)")
    return (
        f"The weights alone take {gib(job.weight_bytes)} GiB of each GPU, which has "
        f"{gib(max(job.machine.gpu_memory - fit.CONTEXT_BYTES, 0))} GiB beside CUDA's own, and "
        f"hostadam does not move weights. You can {', or '.join(remedies)}."
    )


def _why_nothing_fits(nearest: Candidate, candidates: list[Candidate]) -> str:
    job, price = nearest.job, nearest.cost
    if job.weight_bytes + fit.CONTEXT_BYTES > job.machine.gpu_memory:
        return _when_the_weights_do_not_fit(job)
    on_gpu, on_host = price.gpu_bytes + fit.CONTEXT_BYTES, price.host_bytes + job.host_headroom
    needs = {
        "GPU": f"{gib(on_gpu)} GiB of each GPU",
        "host": f"{gib(on_host)} GiB of RAM",
        "unified": f"{gib(job.machine.gpus * on_gpu + on_host)} GiB of memory",
    }
    reason = f"The job needs at least {' and '.join(needs[name] for name in nearest.short_of)}."
    smallest = min(
        (one for one in candidates if one.job is job and not one.config.offloads_gradients),
        key=lambda one: one.cost.host_bytes,
    ).config
    if tokens := search.most_tokens(job, smallest):
        return f"{reason} It would fit with --tokens {tokens}."
    if not job.model.frozen and 0 < (size := search.most_params(job, smallest)) < job.model.params:
        return f"{reason} In the smallest formats, about {_options.shortened(size)} parameters fit."
    return reason


def _faster_on_the_gpu(job: Job, best: Row | None, peers: list[Row]) -> str | None:
    """Names the most exact optimizer on the GPU that fits and is no slower than hostadam."""
    seconds = best["step_seconds"] if best else math.inf
    faster = (p["name"] for p in peers[:2] if p["fits"] and p["step_seconds"] <= seconds)
    return next(faster, None) if math.isfinite(job.machine.gpu_memory) else None


def _notes(question: Question, best: Row | None) -> list[str]:
    job, source, _ = question
    notes = []
    if source.quantization and not job.model.frozen:
        notes.append(f"The {source.quantization} weights count as if they were not quantized.")
    if source.is_diffusion:
        notes.append(
            "Only the denoiser counts, and its tokens are latent patches. Its activations and "
            "times are rough: give --activations, with any encoder that stays on the GPU."
        )
    if best and best["weight_bits"] == 16:
        notes.append("--weight-bits 16 is the least exact format, and adds noise at every step.")
    if job.model.network.dtype == "float32":
        notes.append("The weights count as float32. If you load them in bf16, add --dtype bf16.")
    elif not (job.model.frozen or source.is_diffusion):
        notes.append(
            "Under `bf16: true` many trainers still hold fp32 weights. Load the model in bfloat16 "
            "(LLaMA-Factory: `pure_bf16: true`; TRL: `dtype: bfloat16`), or add --dtype float32."
        )
    return notes


def plan(args: argparse.Namespace) -> dict[str, Any]:
    question = plan_arguments.read(args)
    job = question.job
    model, machine = job.model, job.machine
    jobs = [job] + [job._replace(sharding="fsdp")] * (machine.gpus > 1 and not args.sharding)
    candidates = search.ranked(jobs, [False, True] if args.overlap is None else [args.overlap])
    nearest = search.nearest(candidates)
    options = [
        _row(
            f"{one.job.sharding}: " * (len(jobs) > 1) + (_flags(one.config) or "no flags"),
            one.job,
            one.cost,
            sharding=one.job.sharding,
            **dataclasses.asdict(one.config),
        )
        for one in search.alternatives(candidates, nearest)
    ]
    best, peers = None if nearest.short_of else options[0], _peers(nearest.job)
    return {
        "params": model.network.params,
        "dtype": model.network.dtype,
        "trained_params": model.params,
        "lora_rank": args.lora,
        "base_bits": model.frozen and model.frozen.bits,
        "largest_tensor": model.network.largest,
        "is_tied": model.network.is_tied,
        **machine._asdict(),
        "gpu_memory": machine.gpu_memory if math.isfinite(machine.gpu_memory) else None,
        "measured_rates": question.measured_rates,
        "tokens": job.tokens,
        "micro_batches": job.micro_batches,
        "activation_bytes": round(job.activation_bytes),
        "gpu_headroom": fit.CONTEXT_BYTES,
        "host_headroom": job.host_headroom,
        "command": best and " ".join(f"hostadam run {_flags(nearest.config)} -- COMMAND".split()),
        "best": best,
        "why_nothing_fits": None if best else _why_nothing_fits(nearest, candidates),
        "seconds_without_offload": peers[0]["step_seconds"],
        "faster_on_the_gpu": _faster_on_the_gpu(job, best, peers),
        "options": options,
        "peers": peers,
        "notes": _notes(question, best),
    }


def main(args: argparse.Namespace) -> None:
    result = plan(args)
    print(json.dumps(result, indent=2) if args.json else plan_text.text(result))
