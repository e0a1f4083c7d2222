"""What `hostadam run` costs: in a step, and at the start of each Python process."""

import harness  # isort: skip

import functools
import json
import subprocess
import sys
from pathlib import Path

RUN = [sys.executable, "-m", "hostadam", "run", "--"]
# Each case has its shapes in workloads.py, and how many steps are timed together.
CASES = {"GPT-2": ("gpt2", 1), "LoRA, 448 of 32k": ("lora", 8)}
# Where a process's pages lie moves its speed by a few percent, so several pairs take part.
PAIRS = 3
# For each line of its input, this takes some steps and prints what they have done.
WORKER = """
import functools, sys, torch, hostadam, workloads

@functools.cache
def build(shapes):
    params = workloads.random_parameters(getattr(workloads, shapes)(), torch.bfloat16)
    return params[-1], {kind}(params, lr=1e-4)

for shapes, steps in map(str.split, sys.stdin):
    weight, optimizer = build(shapes)
    for _ in range(int(steps)):
        optimizer.step()
    print(optimizer.updated_elements, weight.double().sum().item(), flush=True)
"""


class Worker:
    def __init__(self, prefix: list[str], kind: str) -> None:
        self.results: list[str] = []
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-c", WORKER.format(kind=kind)],
            cwd=Path(__file__).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def step(self, shapes: str, steps: int) -> None:
        assert self.process.stdout is not None
        print(shapes, steps, file=self.process.stdin, flush=True)
        self.results.append(self.process.stdout.readline())


def time_steps() -> dict[str, harness.Timings]:
    """One process builds hostadam.AdamW, and the other has torch.optim.AdamW taken over."""
    found: dict[str, harness.Timings] = {case: {"class": [], "run": []} for case in CASES}
    for _ in range(PAIRS):
        workers = {"class": Worker([], "hostadam.AdamW"), "run": Worker(RUN, "torch.optim.AdamW")}
        for case, (shapes, steps) in CASES.items():
            calls = {name: functools.partial(w.step, shapes, steps) for name, w in workers.items()}
            for name, seconds in harness.interleave(calls, rounds=31).items():
                found[case][name] += [one / steps for one in seconds]
        assert workers["run"].results == workers["class"].results
        assert all(workers["run"].results)
        for worker in workers.values():
            worker.process.communicate()
    return found


def time_starts(code: str, rounds: int) -> harness.Timings:
    """Starts Python with the environment that `hostadam run` gives a command, and without."""
    show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    environments = {
        name: json.loads(subprocess.check_output([*prefix, *show], stderr=subprocess.DEVNULL))
        for name, prefix in (("class", []), ("run", RUN))
    }
    start = functools.partial(subprocess.run, [sys.executable, "-c", code], check=True)
    contenders = {name: functools.partial(start, env=env) for name, env in environments.items()}
    return harness.interleave(contenders, rounds)


def main() -> None:
    found = {f"a step of {case}": timings for case, timings in time_steps().items()}
    found["starting Python"] = time_starts("pass", 41)
    found["starting Python and importing torch"] = time_starts("import torch", 5)
    rows = []
    for name, timings in found.items():
        without, under = timings["class"], timings["run"]
        more = harness.milliseconds(b - a for a, b in zip(without, under, strict=True))
        ratio = f"{harness.median_ratio(under, without) - 1:+.1%}"
        rows.append([name, harness.milliseconds(without), harness.milliseconds(under), more, ratio])
    harness.print_table(["", "ms without", "ms under hostadam run", "ms more", "share"], rows)


if __name__ == "__main__":
    main()
