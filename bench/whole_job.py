"""Times whole steps of a Trainer job with hostadam and its peers, on a real GPU or the timed one.

Each measurement is a process of its own, and hostadam's run under `hostadam run`. A contender that
the machine cannot hold at the 32 layers of Llama 3 8B runs with fewer, beside a ceiling that has as
many. One that fails or hangs loses only its own figure.
"""

import os

os.environ.update(DS_ACCELERATOR="cuda", DS_SKIP_CUDA_CHECK="1")
import harness  # isort: skip

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from job_contenders import ALL_LAYERS, CEILING, CONTENDERS, PARAMETERS_A_LAYER, README

CARD: Any = getattr(sys.modules.get("simulated_gpu"), "CARD", None)
DEPTHS = (32, 16, 8, 4, 2, 1)
# These stay free on the card for activations, and on the host for Python.
SPARE_GPU_GIB, SPARE_HOST_GIB = 5, 4
UNLIMITED_GIB = 256
GIB = 1 << 30

Result = dict[str, Any]


class Case(NamedTuple):
    tokens: int
    micro_batches: int

    @staticmethod
    def parse(text: str) -> "Case":
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower())):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not tokens x micro-batches, as 512x16 is"
            )
        return Case(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.tokens}x{self.micro_batches}"


class Run(NamedTuple):
    contender: str
    layers: int
    folds: bool = False


def card_gib() -> float:
    if CARD is not None:
        return UNLIMITED_GIB
    # CUDA's context would take memory from the jobs if this process asked.
    code = "import torch; print(torch.cuda.mem_get_info()[1])"
    return int(subprocess.check_output([sys.executable, "-c", code])) / GIB


def deepest_run(name: str, most_layers: int, gpu_gib: float, host_gib: float, folds: bool) -> Run:
    """With `folds`, a contender whose arrays can be shared keeps its layers if RAM is short."""
    contender = CONTENDERS[name]

    def fits(layers: int, bytes_each: float, gib: float) -> bool:
        return layers * PARAMETERS_A_LAYER * bytes_each <= gib * GIB

    for layers in (most_layers, *(depth for depth in DEPTHS if depth < most_layers)):
        fits_the_host = fits(layers, contender.host_bytes, host_gib - SPARE_HOST_GIB)
        fits_the_card = fits(layers, contender.gpu_bytes, gpu_gib - SPARE_GPU_GIB)
        if fits_the_card and (fits_the_host or (folds and contender.can_fold)):
            return Run(name, layers, not fits_the_host)
    return Run(name, 1)


def choose_runs(args: argparse.Namespace) -> list[Run]:
    """The ceiling is never capped, and runs at each depth that another contender has."""
    card, host = card_gib(), harness.proc_bytes("MemAvailable", "/proc/meminfo") / GIB
    runs = [
        deepest_run(
            name,
            args.layers if CONTENDERS[name].can_fold else min(args.layers, args.peer_layers),
            # A shrunken model fits any card.
            card if args.shrink > 1 else min(card, args.gpu_gib or card),
            host,
            folds=CARD is not None,
        )
        for name in args.contenders
        if name != CEILING and (CARD is None or not CONTENDERS[name].needs_hardware)
    ]
    deepest = deepest_run(CEILING, args.layers, card, host, folds=False).layers
    depths = sorted({min(run.layers, deepest) for run in runs} or {deepest}, reverse=True)
    return [*(Run(CEILING, layers) for layers in depths), *runs]


def measure(run: Run, case: Case, args: argparse.Namespace) -> Result:
    """Returns the job's figures, or only why it has failed."""
    job = {**run._asdict(), **case._asdict(), "timeline": args.timeline, "shrink": args.shrink}
    # A short step is timed several times, and a long one evens out the machine's noise by itself.
    job["steps"] = args.steps or min(max(128 // (run.layers * case.micro_batches), 1), 4)
    job["gpu_gib"] = None if run.contender == CEILING else args.gpu_gib
    flags = CONTENDERS[run.contender].flags
    command = (
        [] if flags is None else [sys.executable, "-m", "hostadam", "run", *flags.split(), "--"]
    )
    command += [sys.executable, str(Path(__file__).with_name("trainer_job.py")), json.dumps(job)]
    environment = {
        "SIMULATED_GPU_MIB": str(UNLIMITED_GIB << 10),
        **os.environ,
        # Trainer would spread each batch over all the GPUs that it sees.
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    }
    with tempfile.TemporaryDirectory() as folder:
        answer, log = Path(folder, "answer.json"), Path(folder, "log")
        with log.open("w") as output:
            status = subprocess.call(
                ["timeout", "--signal=KILL", str(args.timeout), *command, str(answer)],
                env=environment,
                stdout=output,
                stderr=output,
            )
        if answer.exists():
            return dict(json.loads(answer.read_text()))
        text = log.read_text(errors="replace")
    print(f"{run.contender}, {case}, ended with status {status}:\n{text[-3000:]}", file=sys.stderr)
    return {"failure": "out of memory" if "OutOfMemoryError" in text else "failed"}


class Results:
    """Each run's figures for each case, in the order of the rounds."""

    def __init__(self, runs: list[Run], cases: list[Case]) -> None:
        self._runs, self._cases = runs, cases
        self.found: dict[tuple[Run, Case], list[Result]] = defaultdict(list)

    def _failure(self, run: Run, case: Case) -> str | None:
        rounds = self.found[run, case] or [{"failure": "not run"}]
        return next((result["failure"] for result in rounds if "failure" in result), None)

    def _median(self, run: Run, case: Case, key: str) -> float:
        return float(statistics.median(result[key] for result in self.found[run, case]))

    def _speed(self, run: Run, case: Case) -> str:
        """A run with fewer layers gets the deepest ceiling's speed, divided by its own ratio."""
        ceilings = [other for other in self._runs if other.contender == CEILING]
        own = min(ceilings, key=lambda other: abs(other.layers - run.layers))
        if failure := self._failure(run, case):
            return failure
        is_comparable = not (self._failure(own, case) or self._failure(ceilings[0], case))
        base = ceilings[0] if is_comparable else run
        seconds = self._median(base, case, "seconds") * ALL_LAYERS / base.layers
        if not is_comparable:
            return f"{case.tokens * case.micro_batches / seconds:,.0f}"
        pairs = zip(self.found[run, case], self.found[own, case], strict=False)
        ratio = statistics.median(a["seconds"] / b["seconds"] for a, b in pairs)
        ratio *= own.layers / run.layers
        return f"{case.tokens * case.micro_batches / seconds / ratio:,.0f} ({ratio:.2f})"

    def _details(self, run: Run) -> list[str]:
        def for_each_case(cell: Callable[[Case], str]) -> str:
            return " / ".join("-" if self._failure(run, c) else cell(c) for c in self._cases)

        def each(case: Case, key: str) -> float:
            return self._median(run, case, key) / self._median(run, case, "parameters")

        return [
            for_each_case(lambda c: f"{100 * self._median(run, c, 'busy'):.0f}"),
            for_each_case(lambda c: f"{self._median(run, c, 'gpu_bytes') / GIB:.1f}"),
            for_each_case(lambda c: f"{each(c, 'host_bytes'):.1f}"),
            for_each_case(
                lambda c: f"{each(c, 'downloaded_bytes'):.0f}+{each(c, 'uploaded_bytes'):.0f}"
            ),
        ]

    def tables(self) -> list[list[list[str]]]:
        """Each table begins with its header."""
        speeds = [
            ["Tokens a second at 8B (times the ceiling's step)", "Layers", *map(str, self._cases)]
        ]
        details = [[f"For {' / '.join(map(str, self._cases))}", "GPU busy, %", "Peak GPU GiB"]]
        details[0] += ["Host bytes a parameter", "Link bytes a parameter, down+up"]
        for run in self._runs:
            if run.contender != CEILING or run is self._runs[0]:
                title = CONTENDERS[run.contender].title
                speeds.append([title, str(run.layers), *(self._speed(run, c) for c in self._cases)])
                details.append([title, *self._details(run)])
        return [speeds, details]

    def write(self, file: Path) -> None:
        """The file has the tables, and every measurement behind them."""
        measurements = [
            {**run._asdict(), "case": str(case), **result}
            for (run, case), rounds in self.found.items()
            for result in rounds
        ]
        file.write_text(json.dumps({"tables": self.tables(), "measurements": measurements}))

    def have_ours_failed(self) -> bool:
        ours = [run for run in self._runs if run.contender == README]
        return any(self._failure(run, case) for run in ours for case in self._cases)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, cases = (
        parser.add_argument,
        list(map(Case.parse, ["512x16", "2048x1", "2048x16", "8192x4"])),
    )
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--cases", nargs="+", type=Case.parse, default=cases, help="tokens x micro-batches")
    add("--layers", type=int, default=ALL_LAYERS, help="the most layers; 32 make the 8B model")
    add("--peer-layers", type=int, default=ALL_LAYERS, help="the most for the peers, to save time")
    add("--gpu-gib", type=float, help="cap the card at this size, for all but the ceiling")
    add("--rounds", type=int, default=3, help="each runs every contender; figures are medians")
    add("--steps", type=int, help="how many to time in a round; default: 1 to 4, by their length")
    add("--timeline", action="store_true", help="show one more step, and where the GPU was idle")
    add("--timeout", type=int, default=600, help="the most seconds for one measurement")
    add("--shrink", type=int, default=1, help="divide the model's width by this, for a test")
    add("--json", type=Path, help="also write the figures to this file, after each measurement")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    runs = choose_runs(args)
    results = Results(runs, args.cases)
    # The runs that are compared follow each other, so that they meet the machine in one state.
    turns = sorted(itertools.product(args.cases, runs), key=lambda turn: -turn[1].layers)
    for _ in range(args.rounds):
        for case, run in turns:
            results.found[run, case].append(result := measure(run, case, args))
            outcome = result.get("failure") or f"{result['seconds']:.3f} s a step"
            print(f"{case}, {run.layers} layers, {run.contender}: {outcome}", file=sys.stderr)
            if result.get("timeline"):
                print(result["timeline"], end="\n\n", flush=True)
            if args.json:
                results.write(args.json)
    print("These figures are SIMULATED." if "simulated_gpu" in sys.modules else "", end="\n\n")
    for header, *rows in results.tables():
        harness.print_table(header, rows)
    sys.exit(results.have_ours_failed())


if __name__ == "__main__":
    main()
