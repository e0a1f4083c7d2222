"""Times opt.step() beside torch's fused AdamW, DeepSpeedCPUAdam and the bandwidth ceiling."""

import harness  # isort: skip

import argparse
import ctypes
import functools
import math
import os
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import hostadam
import peers
import workloads
from hostadam import _core, _moments

CHECKED_STEPS = 2
CHECKED_ELEMENTS = 1 << 16
# After two roundings: the relative error of a moment, and the size below which int8 loses it.
STATE_ERRORS = {"float32": (1e-4, 0.0), "bfloat16": (2**-6, 0.0), "int8": (0.27, 1e-6)}
THREADS = _core.Engine(0).num_threads
LEAST_TRAFFIC_FOR_CEILING = 100e6
FOLDED = "DeepSpeedCPUAdam, folded"


class Case(NamedTuple):
    shapes: workloads.Shapes
    dtype: torch.dtype = torch.bfloat16
    max_norm: float | None = None
    state_dtype: str = "float32"
    amsgrad: bool = False
    # Every weight is every other column of a wider one.
    has_gaps: bool = False
    # The gradients are zero and the moments subnormal, as in unused embedding rows.
    is_subnormal: bool = False
    isa: str = ""
    threads: int = THREADS


_gpt2 = functools.partial(Case, workloads.gpt2())
CASES = {
    "GPT-2": _gpt2(),
    "GPT-2, clipping": _gpt2(max_norm=1.0),
    "GPT-2, bfloat16 state": _gpt2(state_dtype="bfloat16"),
    "GPT-2, int8 state": _gpt2(state_dtype="int8"),
    "GPT-2, fp16": _gpt2(torch.float16),
    "GPT-2, fp32": _gpt2(torch.float32),
    "GPT-2, amsgrad": _gpt2(amsgrad=True),
    "GPT-2, weights with gaps": _gpt2(has_gaps=True),
    "GPT-2, subnormal moments": _gpt2(is_subnormal=True),
    "GPT-2, AVX2": _gpt2(isa="avx2"),
    "GPT-2, one thread": _gpt2(threads=1),
    "Llama, 374M": Case([s for layer in workloads.llama_layers(1024, 24, 32000) for s in layer]),
    "Experts, 1,594 tensors": Case(workloads.mixture_of_experts()),
    "One 512M tensor": Case([(512 << 20,)]),
    "One 1B tensor, fp32": Case([(10**9,)], torch.float32),
    "LoRA, 448 of 32k": Case(workloads.lora()),
    "2,000 of 768": Case([(768,)] * 2000),
    "2,000 of 768, fp32": Case([(768,)] * 2000, torch.float32),
    "10 of 100": Case([(100,)] * 10),
    "10 of 100, fp32": Case([(100,)] * 10, torch.float32),
}


class Result(NamedTuple):
    seconds: float
    bytes_per_second: float
    of_ceiling: float | None
    over_recipe: float
    over_folded: float | None
    # What step() takes beyond the engine's own time.
    python_seconds: float
    tensors: int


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


def bytes_per_parameter(case: Case) -> float:
    """Read plus written, by count."""
    own: float = {torch.float32: 28, torch.bfloat16: 26, torch.float16: 30}[case.dtype]
    own -= 2 * (8 - _moments.BYTES_PER_ELEMENT[case.state_dtype])
    return own + 8 * case.amsgrad + (case.max_norm is not None) * case.dtype.itemsize


def tail(tensor: Tensor) -> Tensor:
    """The last rows of a tensor, on which results are checked."""
    return tensor.detach()[-max(CHECKED_ELEMENTS // tensor[0].numel(), 1) :]


class Checker:
    """torch's unfused AdamW on the tail of each tensor."""

    def __init__(self, params: list[Tensor], grads: list[Tensor], case: Case) -> None:
        self.params, self.case = params, case
        self.starts = [tail(p).clone() for p in params]
        factor = 1.0
        if case.max_norm is not None:
            pieces = (piece for g in grads for piece in g.view(-1).split(1 << 22))
            norm = math.sqrt(sum(piece.double().square().sum().item() for piece in pieces))
            factor = min(case.max_norm / norm, 1.0)
        self.weights = workloads.with_grads(
            [start.float().clone() for start in self.starts],
            [tail(g).float() * factor for g in grads],
        )
        self.reference = torch.optim.AdamW(self.weights, amsgrad=case.amsgrad, **peers.SETTINGS)
        for _ in range(CHECKED_STEPS):
            self.reference.step()

    def check(self, name: str, states: list[Any], error: float, floor: float) -> None:
        for param, state, weight in zip(self.params, states, self.weights, strict=True):
            expected = self.reference.state[weight]
            for ours, theirs, rtol, atol in (
                (param, weight, torch.finfo(param.dtype).eps, 1e-5 + 2e-3 * error + 1e3 * floor),
                (state["exp_avg"], expected["exp_avg"], error, floor),
                (state["exp_avg_sq"], expected["exp_avg_sq"], 2 * error, floor**2),
            ):
                if not torch.allclose(tail(ours).float(), theirs, rtol=rtol, atol=atol):
                    raise AssertionError(f"{name} is wrong")


@torch.no_grad()
def checked_contenders(case: Case) -> tuple[hostadam.AdamW, dict[str, Callable[[], object]]]:
    """All share the weights and fp32 moments, so that the largest case fits in 24 GiB."""
    params = workloads.random_tensors(case.shapes, case.dtype, 0)
    grads = workloads.random_tensors(case.shapes, case.dtype, 1)
    if case.has_gaps:
        params = [p.repeat_interleave(2, -1)[..., ::2] for p in params]
    checker = Checker(workloads.with_grads(params, grads), grads, case)
    with mock.patch.dict(os.environ, HOSTADAM_ISA=case.isa):
        ours = hostadam.AdamW(
            params,
            amsgrad=case.amsgrad,
            num_threads=case.threads,
            max_grad_norm=case.max_norm,
            state_dtype=case.state_dtype,
            **peers.SETTINGS,
        )
        for _ in range(CHECKED_STEPS):
            ours.step()
    states = [_moments.recoded(ours.state[p], p, "float32") for p in params]
    checker.check("hostadam", states, *STATE_ERRORS[case.state_dtype])
    moments = [{k: v.float() for k, v in state.items() if "exp_avg" in k} for state in states]

    recipe = peers.Recipe(params, case.max_norm)
    variants = [(name, make, recipe.step) for name, make in peers.OPTIMIZERS.items()]
    if case.amsgrad:  # DeepSpeedCPUAdam ignores it.
        variants.pop()
    elif case.dtype == torch.bfloat16 and not case.has_gaps:
        variants.append((FOLDED, peers.OPTIMIZERS["DeepSpeedCPUAdam"], recipe.folded_step))
    contenders: dict[str, Callable[[], object]] = {"hostadam": ours.step}
    for name, make, step in variants:
        peer = make(recipe.masters, amsgrad=case.amsgrad)
        for master, start, shared in zip(recipe.masters, checker.starts, moments, strict=True):
            tail(master).copy_(start)
            counter = torch.zeros(()) if name == "torch fused" else 0
            peer.state[master] = {"step": counter, **{k: v.zero_() for k, v in shared.items()}}
        contenders[name] = functools.partial(step, peer)
        for _ in range(CHECKED_STEPS):
            contenders[name]()
        # torch sums a CPU gradient's squares in fp32, which loses a few percent of a long one.
        checker.check(name, moments, 1e-4 if case.max_norm is None else 0.1, 0.0)
    return ours, contenders


def measure(case: Case, rounds: int) -> Result:
    torch.set_num_threads(case.threads)
    ours, contenders = checked_contenders(case)
    ceilings: list[float] = []

    def before(_: str) -> None:
        for param, state in ours.state.items() if case.is_subnormal else ():
            param.grad.zero_()  # type: ignore[union-attr]
            state["exp_avg"].fill_(1e-39)
            state["exp_avg_sq"].fill_(1e-39)

    def step() -> None:
        ours.step()
        engine_seconds.append(sum(ours._runtime.times.seconds[key] for key in ("update", "norm")))

    engine_seconds: list[float] = []
    contenders["hostadam"] = step
    traffic = sum(map(math.prod, case.shapes)) * bytes_per_parameter(case)
    # The ceiling's pass empties the caches, which would be most of a tiny case's time.
    if traffic > LEAST_TRAFFIC_FOR_CEILING:
        contenders["ceiling"] = lambda: ceilings.append(ceiling(case.threads)())
    timings = harness.interleave(contenders, rounds, before)
    timings.pop("ceiling", None)
    mine, folded = timings.pop("hostadam"), timings.pop(FOLDED, None)
    python_seconds = [a - b for a, b in zip(mine, engine_seconds[1:], strict=True)]
    rates = [traffic / seconds for seconds in mine]
    return Result(
        statistics.median(mine),
        traffic / statistics.median(mine),
        harness.median_ratio(rates, ceilings[1:]) if ceilings else None,
        min(harness.median_ratio(seconds, mine) for seconds in timings.values()),
        harness.median_ratio(folded, mine) if folded else None,
        statistics.median(python_seconds),
        len(case.shapes),
    )


def table(results: dict[str, Result]) -> tuple[list[str], list[list[str]]]:
    header = ["Case", "ms", "GB/s", "Of the ceiling", "Over the faster peer", "Over folded"]
    return [*header, "Python, us"], [
        [
            title,
            f"{result.seconds * 1e3:.3g}",
            f"{result.bytes_per_second / 1e9:.0f}",
            f"{result.of_ceiling:.0%}" if result.of_ceiling else "",
            f"{result.over_recipe:.2f}x",
            f"{result.over_folded:.2f}x" if result.over_folded else "",
            f"{result.python_seconds * 1e6:.0f}",
        ]
        for title, result in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"parts of these names: {'; '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    titles = [title for title in CASES if any(part in title for part in args.cases or [""])]
    if not titles:
        parser.error("no case has such a name")
    harness.print_table(*table({title: measure(CASES[title], args.rounds) for title in titles}))


if __name__ == "__main__":
    main()
