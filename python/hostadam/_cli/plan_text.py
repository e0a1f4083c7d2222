"""Writes the answer of `hostadam plan` so that it fits on one screen."""

import textwrap
from typing import Any

from hostadam._cli.quantities import gib
from hostadam._options import shortened

Result = dict[str, Any]

_COLUMNS = 100
_SHARDED_BY = {
    "ddp": "DDP",
    "fsdp": "FSDP2",
    **{f"zero{stage}": f'ZeRO-{stage} and "offload_optimizer"' for stage in (1, 2, 3)},
}


def _filled(*sentences: str) -> str:
    return textwrap.fill(" ".join(filter(None, sentences)), _COLUMNS, break_on_hyphens=False)


def _seconds(value: float) -> str:
    return f"{value:.{1 if value >= 10 else 2}f}"


def _job(result: Result) -> str:
    kind = f"{result['base_bits']:g}-bit" if result["base_bits"] else result["dtype"]
    model = f"{shortened(result['params'])} {kind} parameters"
    if result["lora_rank"]:
        model = f"{shortened(result['trained_params'])} LoRA parameters on {model}"
    card = "any size" if result["gpu_memory"] is None else f"{gib(result['gpu_memory'])} GiB"
    gpus = f"{result['gpus']} GPU{'s' * (result['gpus'] > 1)}"
    machine = f"{gpus} of {card}, {gib(result['host_memory'])} GiB of RAM"
    if result["is_unified"]:
        machine = f"{gpus}, {card} of unified memory"
    return _filled(
        f"{model}, {result['micro_batches']} x {result['tokens']:,} tokens a step,", machine
    )


def _without_hostadam(result: Result) -> str:
    fused, paged, _ = result["peers"]
    if result["faster_on_the_gpu"] == fused["name"]:
        return "This job does not need hostadam: fused AdamW fits on the GPU, and is faster."
    if result["faster_on_the_gpu"] != paged["name"]:
        return ""
    loses = result["dtype"] != "float32" and not result["lora_rank"]
    flaw = "rounds small updates away" if loses else "has 8-bit state"
    return f"{paged['name']} fits{' and is faster' * bool(result['best'])}, but it {flaw}."


def _answer(result: Result) -> list[str]:
    if (best := result["best"]) is None:
        return [_filled("Nothing fits.", result["why_nothing_fits"], _without_hostadam(result))]
    is_plain = (best["sharding"], result["gpus"]) == ("ddp", 1)
    ceiling, share = result["seconds_without_offload"], best["offloaded_share"]
    leaving = "All" if share == 1 else f"{min(max(share, 0.01), 0.99):.0%}"
    lines = [f"    {result['command']}"]
    if result["faster_on_the_gpu"]:
        lines.insert(0, _filled(_without_hostadam(result), "With hostadam:"))
    return [
        "\n".join(lines),
        _filled(
            "" if is_plain else f"That is for a job with {_SHARDED_BY[best['sharding']]}.",
            f"A step takes about {_seconds(best['step_seconds'])} s "
            f"({best['tokens_per_second']:,.0f} tokens a second), against {_seconds(ceiling)} s "
            f"without offload, which is {ceiling / best['step_seconds']:.0%} of full speed.",
            f"{leaving} of the gradients go to RAM in each micro-batch." if share else "",
        ),
    ]


def _table(result: Result) -> str:
    lines = ["step s  GPU GiB  RAM GiB  fits"]
    for row in sorted((*result["options"], *result["peers"]), key=lambda row: row["step_seconds"]):
        short = "+".join(row["short_of"]).replace("host", "RAM").replace("unified", "memory")
        verdict = f"no: {short}" if short else "chosen" if row is result["best"] else "yes"
        name = f"hostadam, {row['name']}" if "sharding" in row else row["name"]
        seconds, on_gpu, on_host = row["step_seconds"], row["gpu_bytes"], row["host_bytes"]
        start = f"{_seconds(seconds):>6}{gib(on_gpu):>9}{gib(on_host):>9}  {verdict:13}"
        indents: Any = {"initial_indent": start, "subsequent_indent": " " * (len(start) + 2)}
        lines += textwrap.wrap(name, _COLUMNS, break_on_hyphens=False, **indents)
    return "\n".join(lines)


def _assumptions(result: Result) -> str:
    return _filled(
        f"The table counts {gib(result['activation_bytes'])} GiB of checkpointed "
        f"activations. CUDA takes {gib(result['gpu_headroom'])} GiB more, and the job "
        f"{gib(result['host_headroom'])} GiB more RAM. Times are computed for "
        f"{result['gpu_flops'] / 1e12:.3g} TFLOPS, {result['host_bandwidth'] / 1e9:.0f} GB/s of "
        f"RAM and {result['link_bandwidth'] / 1e9:.0f} GB/s a link"
        f"{', as measured here' * (len(result['measured_rates']) == 4)}"
        f"{', without the communication between GPUs' * (result['gpus'] > 1)}.",
        "There is no GPU here, so give --gpu-memory." * (result["gpu_memory"] is None),
    )


def text(result: Result) -> str:
    small_print = f"{_assumptions(result)}\n{_filled(*result['notes'])}".rstrip()
    return "\n\n".join(filter(None, [_job(result), *_answer(result), _table(result), small_print]))
