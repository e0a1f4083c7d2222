"""Compares the steps that whole_job.py has timed with the estimates of `hostadam plan`'s model.

It takes the JSON files of whole_job.py and of card_rates.py, both from one machine.
"""

import harness  # isort: skip

import argparse
import json
import math
import statistics
from collections import defaultdict
from pathlib import Path

from hostadam._cli import run
from hostadam._config import OPTIONS, Config
from hostadam._placement import cost
from hostadam._placement.job import Job, Machine, Model
from job_contenders import (
    ALL_LAYERS,
    CEILING,
    CONTENDERS,
    HEADS,
    KEY_HEADS,
    MLP_WIDTH,
    VOCABULARY,
    WIDTH,
)
from whole_job import GIB, Case

KEYS_WIDTH = WIDTH // HEADS * KEY_HEADS


def llama(layers: int) -> Model:
    vocabulary = VOCABULARY * layers // ALL_LAYERS
    embedding = vocabulary * WIDTH
    rows = WIDTH, KEYS_WIDTH, KEYS_WIDTH, WIDTH, MLP_WIDTH, MLP_WIDTH, MLP_WIDTH, 1, 1
    tensors = [embedding, *[count * WIDTH for count in rows] * layers, WIDTH, embedding]
    return Model(tensors, "bfloat16", width=WIDTH, layers=layers, vocabulary=vocabulary)


def estimate(name: str, job: Job) -> float | None:
    """Returns None for a contender that the model does not cover."""
    job = job._replace(sharding=name[:5] if name.startswith("zero") else "ddp")
    if name.startswith("fsdp"):
        return None
    if (flags := CONTENDERS[name].flags) is not None:
        run.add_arguments(parser := argparse.ArgumentParser())
        given = vars(parser.parse_args(run.with_every_value([*flags.split(), "--", "job"])))
        config = Config().with_options({key: given[key] for key in given.keys() & OPTIONS})
        return cost.with_hostadam(job, config).step_seconds
    if name == CEILING:
        return cost.on_the_gpu(job).step_seconds
    return cost.zero_offload(job).step_seconds if job.zero_stage else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=Path)
    parser.add_argument("rates", type=Path)
    parser.add_argument(
        "--gpu-gib", type=float, default=math.inf, help="the card's size, or whole_job.py's cap"
    )
    args = parser.parse_args()
    rates = json.loads(args.rates.read_text())["machine"]
    machine = Machine(**rates, gpu_memory=args.gpu_gib * GIB)
    timed = defaultdict(list)
    for one in json.loads(args.steps.read_text())["measurements"]:
        if "seconds" in one:
            timed[one["contender"], one["layers"], one["case"]].append(one["seconds"])

    rows = []
    for (name, layers, case), rounds in timed.items():
        job = Job(llama(layers), machine, "ddp", *Case.parse(case))
        if (expected := estimate(name, job)) is not None:
            seconds = statistics.median(rounds)
            figures = f"{seconds:.2f}", f"{expected:.2f}", f"{expected / seconds - 1:+.0%}"
            rows.append([CONTENDERS[name].title, str(layers), case, *figures])
    harness.print_table(["Contender", "Layers", "Case", "Seconds", "Estimate", "Error"], rows)


if __name__ == "__main__":
    main()
