"""Times opt.step() beside torch's fused AdamW, DeepSpeed's kernels and the bandwidth ceiling.

Each instruction set is measured in a process of its own, in which the peers use that set too.
"""

import harness  # isort: skip

import argparse
import ctypes
import functools
import json
import math
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hostadam
import peers
import workloads
from checking import STATE_ERRORS, Checker
from hostadam import _core, _options
from hostadam._options import Precision
from hostadam._state import schema

THREADS = _core.Engine(0).num_threads
LEAST_TRAFFIC_FOR_CEILING = 100e6
FORMATS = tuple(map(Precision, _options.STATE_DTYPES))
SHORT_WEIGHTS = Precision("int8", 24), Precision("int8", 16), Precision("bfloat16", 16)
DEFAULT = "float32 state"
# The contenders of the second table, by their columns.
OTHERS = FOLDED, REFLOW, FIRST_PASS = "folded", "Reflow", "its first pass"


class Case(NamedTuple):
    shapes: workloads.Shapes
    dtype: torch.dtype = torch.bfloat16
    max_norm: float | None = None
    # Each has an optimizer of its own in the same rounds. The first is the default.
    formats: tuple[Precision, ...] = FORMATS[:1]
    amsgrad: bool = False
    # Every weight is every other column of a wider one.
    has_gaps: bool = False
    # The gradients are zero and the moments subnormal, as in unused embedding rows.
    is_subnormal: bool = False
    threads: int = THREADS


_gpt2 = functools.partial(Case, workloads.gpt2())
_llama = [shape for layer in workloads.llama_layers(1024, 24, 32000) for shape in layer]
CASES = {
    "GPT-2": _gpt2(formats=FORMATS + SHORT_WEIGHTS),
    "GPT-2, one thread": _gpt2(formats=FORMATS, threads=1),
    "GPT-2, clipping": _gpt2(max_norm=1.0),
    "GPT-2, fp16": _gpt2(torch.float16),
    "GPT-2, fp32": _gpt2(torch.float32),
    "GPT-2, amsgrad": _gpt2(amsgrad=True),
    "GPT-2, non-contiguous": _gpt2(has_gaps=True),
    "GPT-2, subnormal moments": _gpt2(is_subnormal=True),
    "Llama, 374M": Case(_llama, formats=FORMATS),
    "Experts, 1,594 tensors": Case(workloads.mixture_of_experts()),
    "One 256M tensor": Case([(256 << 20,)], formats=FORMATS[:2]),
    "One 256M tensor, fp32": Case([(256 << 20,)], torch.float32),
    "LoRA, 448 of 32k": Case(workloads.lora()),
    "ConvNet, 150 tensors, fp32": Case(workloads.convnet(), torch.float32),
    "2,000 of 768": Case([(768,)] * 2000),
    "2,000 of 768, fp32": Case([(768,)] * 2000, torch.float32),
    "10 of 100, fp32": Case([(100,)] * 10, torch.float32),
    "One scalar, fp32": Case([()], torch.float32),
}


class Result(NamedTuple):
    seconds: float
    bytes_per_second: float
    of_ceiling: float | None
    over_recipe: float
    # The speed over each of OTHERS that ran, and over our own DEFAULT.
    over: dict[str, float]
    # What step() takes beyond the engine's own time.
    python_seconds: float


@functools.cache
def ceiling(threads: int) -> Callable[[], float]:
    """A function that measures the bytes read plus written a second."""
    library = ctypes.CDLL(str(harness.BUILD / "bench/libceiling.so"))
    library.ceiling_create.restype, library.ceiling_measure.restype = (
        ctypes.c_void_p,
        ctypes.c_double,
    )
    return functools.partial(
        library.ceiling_measure, ctypes.c_void_p(library.ceiling_create(threads))
    )


def name_of(precision: Precision) -> str:
    state_dtype, bits = precision
    return f"{state_dtype} state" + f", {bits}-bit weights" * (bits != 32)


def bytes_per_parameter(case: Case, precision: Precision) -> float:
    """Read plus written, by count."""
    state = schema.bytes_per_element(precision.state_dtype, case.dtype, precision.weight_bits)
    own = 3 * case.dtype.itemsize + 2 * state
    return own + 8 * case.amsgrad + (case.max_norm is not None) * case.dtype.itemsize


Contenders = dict[str, Callable[[], object]]


def _with_float_moments(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Reading int8 moments converts them until the next step, which the warm-up then takes."""
    return {key: state[key] for key in (*schema.TORCH_KEYS, *state) if key in state}


def checked_optimizer(checker: Checker, case: Case, precision: Precision) -> hostadam.AdamW:
    ours = hostadam.AdamW(
        checker.params,
        amsgrad=case.amsgrad,
        num_threads=case.threads,
        max_grad_norm=case.max_norm,
        **precision._asdict(),
        **peers.SETTINGS,
    )
    checker.run(ours.step, checker.params)
    states = (_with_float_moments(ours.state[p]) for p in checker.params)
    errors = STATE_ERRORS[precision.state_dtype]
    checker.check(f"hostadam with {name_of(precision)}", states, *errors, precision.weight_bits)
    return ours


def checked_peers(checker: Checker, case: Case, moments: list[dict[str, Tensor]]) -> Contenders:
    recipe = peers.Recipe(checker.params, case.max_norm)

    def stepper(name: str, step: Callable[[Any], None]) -> Callable[[], object]:
        peer = peers.OPTIMIZERS[name](recipe.masters, amsgrad=case.amsgrad)
        for master, shared in zip(recipe.masters, moments, strict=True):
            peer.state[master] = {"step": torch.zeros(()) if name == "torch fused" else 0, **shared}
        return functools.partial(step, peer)

    # DeepSpeed's kernels have no amsgrad.
    names = ["torch fused"] if case.amsgrad else peers.OPTIMIZERS
    contenders = {name: stepper(name, recipe.step) for name in names}
    reflow = None
    if case.dtype == torch.bfloat16 and not (case.amsgrad or case.has_gaps):
        contenders[FOLDED] = stepper("DeepSpeedCPUAdam", recipe.folded_step)
        if case.max_norm is None and peers.Reflow.is_available():
            reflow = peers.Reflow(recipe, moments)
            contenders[REFLOW] = reflow.step
    for name, step in contenders.items():
        torch._foreach_zero_([moment for shared in moments for moment in shared.values()])
        checker.run(step, recipe.masters)
        # torch sums a CPU gradient's squares in fp32, which loses a few percent of a long one.
        checker.check(name, moments, 1e-4 if case.max_norm is None else 0.1, 0.0)
    return contenders if reflow is None else {**contenders, FIRST_PASS: reflow.first_pass}


@torch.no_grad()
def checked_contenders(case: Case) -> tuple[dict[str, hostadam.AdamW], Contenders]:
    """All share the weights, and the peers share our fp32 moments, to save memory."""
    params = workloads.random_tensors(case.shapes, case.dtype, 0)
    grads = workloads.random_tensors(case.shapes, case.dtype, 1)
    if case.has_gaps:
        params = [p.repeat_interleave(2, -1)[..., ::2] for p in params]
    checker = Checker(workloads.with_grads(params, grads), grads, case.max_norm, case.amsgrad)
    ours = {name_of(each): checked_optimizer(checker, case, each) for each in case.formats}
    states = map(ours[DEFAULT].state.__getitem__, params)
    moments = [{k: v for k, v in state.items() if "exp_avg" in k} for state in states]
    return ours, checked_peers(checker, case, moments)


def measure(title: str, rounds: int) -> dict[str, Result]:
    """One result for each of the case's formats."""
    case = CASES[title]
    torch.set_num_threads(case.threads)
    ours, contenders = checked_contenders(case)
    contenders.update({name: optimizer.step for name, optimizer in ours.items()})
    ceilings: list[float] = []
    engine_seconds: dict[str, list[float]] = {name: [] for name in ours}

    def before(_: str) -> None:
        for param, state in ours[DEFAULT].state.items() if case.is_subnormal else ():
            param.grad.zero_()  # type: ignore[union-attr]
            state["exp_avg"].fill_(1e-39)
            state["exp_avg_sq"].fill_(1e-39)

    def after(name: str) -> None:
        if name in ours:
            seconds = ours[name]._runner.times.report()
            engine_seconds[name].append(seconds["update"] + seconds["norm"])

    elements = sum(map(math.prod, case.shapes))
    # The ceiling's pass empties the caches, which would be most of a tiny case's time.
    if elements * bytes_per_parameter(case, FORMATS[0]) > LEAST_TRAFFIC_FOR_CEILING:
        contenders["ceiling"] = lambda: ceilings.append(ceiling(case.threads)())
    timings = harness.interleave(contenders, rounds, before, after)

    def result(name: str, precision: Precision) -> Result:
        mine = timings[name]
        over = {other: harness.median_ratio(seconds, mine) for other, seconds in timings.items()}
        rates = [elements * bytes_per_parameter(case, precision) / seconds for seconds in mine]
        return Result(
            statistics.median(mine),
            statistics.median(rates),
            harness.median_ratio(rates, ceilings[1:]) if ceilings else None,
            min(over[peer] for peer in peers.OPTIMIZERS if peer in over),
            {other: over[other] for other in (DEFAULT, *OTHERS) if other in over.keys() - {name}},
            statistics.median(a - b for a, b in zip(mine, engine_seconds[name][1:], strict=True)),
        )

    return {
        title if name == DEFAULT else f"{title}, {name}": result(name, precision)
        for name, precision in zip(ours, case.formats, strict=True)
    }


def print_tables(results: dict[str, dict[str, Result]]) -> None:
    """`results` has the same rows for each instruction set, the widest first."""
    widest = next(iter(results.values()))
    header, rows = ["Case"], {title: [title] for title in widest}
    other_header = header.copy()
    other_rows = {title: [title] for title, result in widest.items() if result.over}
    for isa, by_title in results.items():
        header += [f"{isa}: ms", "GB/s", "of the ceiling", "over the faster peer"]
        other_header += [f"{isa}: over float32 state", *OTHERS]
        for title, result in by_title.items():
            rows[title] += [
                f"{result.seconds * 1e3:.3g}",
                f"{result.bytes_per_second / 1e9:.0f}",
                f"{result.of_ceiling:.0%}" if result.of_ceiling else "",
                f"{result.over_recipe:.2f}x",
            ]
            ratios = map(result.over.get, (DEFAULT, *OTHERS))
            other_rows.get(title, []).extend(f"{ratio:.2f}x" if ratio else "" for ratio in ratios)
    for title, result in widest.items():
        rows[title].append(f"{result.python_seconds * 1e6:.0f}")
    harness.print_table([*header, "Python, us"], rows.values())
    if other_rows:
        harness.print_table(other_header, other_rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"patterns for these names: {'; '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--json", action="store_true", help="measure in this process only")
    args = parser.parse_args()
    titles = [t for t in CASES if any(re.search(pattern, t) for pattern in args.cases or [""])]
    if not titles:
        parser.error("no case has such a name")
    if args.json:
        print(json.dumps({k: v for t in titles for k, v in measure(t, args.rounds).items()}))
        return
    results = {}
    for isa, environment in harness.environments().items():
        output = subprocess.check_output([sys.executable, *sys.argv, "--json"], env=environment)
        # DeepSpeed prints lines of its own first.
        results[isa] = {k: Result(*v) for k, v in json.loads(output.splitlines()[-1]).items()}
    print_tables(results)


if __name__ == "__main__":
    main()
