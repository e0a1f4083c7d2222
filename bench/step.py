"""Times opt.step() beside torch's fused AdamW, DeepSpeedCPUAdam and the bandwidth ceiling."""

import harness  # isort: skip

import argparse
import functools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import hostadam
import peers
import workloads
from ceiling import Ceiling
from hostadam import _core, _moments

CHECKED_STEPS = 2
# After two roundings: the relative error of a moment, and the size below which int8 loses it.
STATE_ERRORS = {"float32": (1e-4, 0.0), "bfloat16": (2**-6, 0.0), "int8": (0.27, 1e-6)}


class Case(NamedTuple):
    shapes: workloads.Shapes
    dtype: torch.dtype
    max_norm: float | None = None
    state_dtype: str = "float32"


CASES = {
    "gpt2-bf16": Case(workloads.gpt2(), torch.bfloat16),
    "512m-bf16": Case([(512 << 20,)], torch.bfloat16),
    "gpt2-bf16-clip": Case(workloads.gpt2(), torch.bfloat16, 1.0),
    "512m-bf16-clip": Case([(512 << 20,)], torch.bfloat16, 1.0),
    "gpt2-bf16-state-bf16": Case(workloads.gpt2(), torch.bfloat16, None, "bfloat16"),
    "gpt2-bf16-state-int8": Case(workloads.gpt2(), torch.bfloat16, None, "int8"),
    "gpt2-fp32": Case(workloads.gpt2(), torch.float32),
    "512m-fp32": Case([(512 << 20,)], torch.float32),
    "gpt2-fp16": Case(workloads.gpt2(), torch.float16),
    "lora-bf16": Case(workloads.lora(), torch.bfloat16),
    "2000x768-fp32": Case([(768,)] * 2000, torch.float32),
    "2000x768-bf16": Case([(768,)] * 2000, torch.bfloat16),
}


def bytes_per_parameter(name: str, case: Case) -> float:
    """Read plus written, by count."""
    clips = case.max_norm is not None
    if name == "hostadam":
        own: float = {torch.float32: 28, torch.bfloat16: 26, torch.float16: 30}[case.dtype]
        own -= 2 * (8 - _moments.BYTES_PER_ELEMENT[case.state_dtype])
        return own + clips * case.dtype.itemsize
    if name.endswith("folded"):
        return 36 + 4 * clips
    return (28 if case.dtype == torch.float32 else 40) + 12 * clips


def assert_close(name: str, ours: Tensor, theirs: Tensor, rtol: float, atol: float) -> None:
    for a, b in zip(ours.view(-1).split(1 << 22), theirs.view(-1).split(1 << 22), strict=True):
        if not torch.allclose(a.float(), b.float(), rtol=rtol, atol=atol):
            raise AssertionError(f"hostadam and {name} disagree")


@torch.no_grad()
def checked_contenders(case: Case, threads: int) -> dict[str, Callable[[], object]]:
    """Each peer takes two steps from hostadam's start, and must end where hostadam did.

    The peers share their masters and moments, so that the largest case fits in 24 GiB.
    """
    params = workloads.random_parameters(case.shapes, case.dtype)
    ours = hostadam.AdamW(
        params,
        num_threads=threads,
        max_grad_norm=case.max_norm,
        state_dtype=case.state_dtype,
        **peers.SETTINGS,
    )
    for _ in range(CHECKED_STEPS):
        ours.step()
    contenders: dict[str, Callable[[], object]] = {"hostadam": ours.step}

    grads = [p.grad for p in params if p.grad is not None]
    recipe = peers.Recipe(
        workloads.with_grads([torch.empty_like(p) for p in params], grads), case.max_norm
    )
    moments = [
        {key: torch.empty_like(master) for key in ("exp_avg", "exp_avg_sq")}
        for master in recipe.masters
    ]
    variants = [(name, make, recipe.step) for name, make in peers.OPTIMIZERS.items()]
    if case.dtype == torch.bfloat16:
        make = peers.OPTIMIZERS["DeepSpeedCPUAdam"]
        variants.append(("DeepSpeedCPUAdam, folded", make, recipe.folded_step))

    for name, make, step in variants:
        torch._foreach_copy_(recipe.masters, workloads.random_tensors(case.shapes, case.dtype, 0))
        peer = make(recipe.masters)
        for master, shared in zip(recipe.masters, moments, strict=True):
            counter = torch.zeros(()) if name == "torch fused" else 0
            peer.state[master] = {"step": counter, **{k: v.zero_() for k, v in shared.items()}}
        contenders[name] = functools.partial(step, peer)
        for _ in range(CHECKED_STEPS):
            contenders[name]()

        # torch sums a CPU gradient's squares in fp32, which loses much of a very long one. That
        # scales its moments, so the norm is checked against double precision instead.
        factor = 1.0
        error, floor = STATE_ERRORS[case.state_dtype]
        if ours.grad_norm is not None:
            factor = ours.grad_norm / torch.nn.utils.get_total_norm(g.float() for g in grads).item()
        for mine, theirs, shared in zip(params, recipe.params, moments, strict=True):
            state = _moments.recoded(ours.state[mine], mine, "float32")
            assert_close(name, state["exp_avg"] * factor, shared["exp_avg"], error, floor)
            assert_close(
                name, state["exp_avg_sq"] * factor**2, shared["exp_avg_sq"], 2 * error, floor**2
            )
            if math.isclose(factor, 1.0, rel_tol=0.01):
                assert_close(
                    name,
                    mine,
                    theirs,
                    torch.finfo(case.dtype).eps,
                    1e-5 + 2e-3 * error + 1e3 * floor,
                )

    if ours.grad_norm is not None:
        pieces = (piece for g in grads for piece in g.view(-1).split(1 << 22))
        exact = math.sqrt(sum(piece.double().square().sum().item() for piece in pieces))
        if not math.isclose(ours.grad_norm, exact, rel_tol=1e-6):
            raise AssertionError(f"the norm is {exact}, not {ours.grad_norm}")
    return contenders


def run(title: str, case: Case, threads: int, rounds: int) -> None:
    count = sum(map(math.prod, case.shapes))
    contenders = checked_contenders(case, threads)
    traffic = {name: int(count * bytes_per_parameter(name, case)) for name in contenders}
    traffic["ceiling"] = traffic["hostadam"]
    contenders["ceiling"] = Ceiling(traffic["ceiling"], threads)
    timings = harness.interleave(contenders, rounds)

    rows = []
    for name, seconds in timings.items():
        share = harness.median_ratio(timings["ceiling"], seconds) * traffic[name]
        rows.append(
            [
                name,
                harness.milliseconds(seconds),
                f"{traffic[name] / statistics.median(seconds) / 1e9:.1f}",
                f"{share / traffic['ceiling']:.0%}",
                f"{harness.median_ratio(seconds, timings['hostadam']):.2f}x",
            ]
        )
    harness.print_table([title, "ms", "GB/s", "of ceiling", "time / hostadam's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=_core.Engine(0).num_threads)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")

    torch.set_num_threads(args.threads)
    print(f"{args.threads} threads, {_core.Engine(1).isa}, torch {torch.__version__}\n")
    for title in args.cases or CASES:
        run(title, CASES[title], args.threads, args.rounds)


if __name__ == "__main__":
    main()
