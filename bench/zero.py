"""Times engine.step() under ZeRO offload on GPT-2 (124M, bf16, clipping on), stock and on hostadam.

With --release it uses a release of DeepSpeed that scripts/check_deepspeed.py has installed.
With --cold it times, for each, a new process with empty caches up to its first step.
"""

import harness  # isort: skip

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import hostadam
import workloads


def use_release(release: str) -> None:
    """Each release compiles its own kernel, into its own folder."""
    folder = harness.BUILD.parent / "deepspeed" / release
    if not folder.is_dir():
        sys.exit(f"Run scripts/check_deepspeed.py {release} first, which installs it")
    sys.path.insert(0, str(folder))
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder / "extensions")


def start(stage: int, state_dtype: str | None) -> Any:
    """Without a `state_dtype`, the engine runs on DeepSpeed's own optimizer."""
    import deepspeed

    hostadam.deepspeed.disable()
    if state_dtype:
        hostadam.deepspeed.enable(state_dtype=state_dtype)
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    model = workloads.gpt2_model()
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def backward(engine: Any) -> None:
    engine.backward(workloads.loss_of(engine))


def compare(stage: int, rounds: int) -> list[list[str]]:
    engines = {"stock": start(stage, None)}
    for name in ("float32", "bfloat16"):
        engines[f"hostadam, {name} state"] = start(stage, name)
    for name, engine in engines.items():
        backward(engine)
        engine.step()
        (ours,), (theirs,) = (e.basic_optimizer.state.items() for e in (engine, engines["stock"]))
        error = 2**-7 if "bfloat16" in name else 1e-4
        torch.testing.assert_close(ours, theirs, rtol=error, atol=1e-7, check_dtype=False)

    steps = {name: engine.step for name, engine in engines.items()}
    timings = harness.interleave(steps, rounds, before=lambda name: backward(engines[name]))
    return [
        [
            f"ZeRO-{stage}, {name}",
            harness.milliseconds(t),
            f"{harness.median_ratio(timings['stock'], t):.2f}x",
        ]
        for name, t in timings.items()
    ]


def cold_start(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        begin = time.perf_counter()
        command = [sys.executable, __file__, "--first-step", name]
        subprocess.run(command, env={**os.environ, "TORCH_EXTENSIONS_DIR": cache}, check=True)
        compiled = ", ".join(path.stem for path in Path(cache).glob("**/*.so"))
    return [name, f"{time.perf_counter() - begin:.0f}", compiled or "nothing"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--release")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--first-step", choices=["stock", "hostadam"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cold:
        rows = [cold_start(name) for name in ("stock", "hostadam")]
        harness.print_table(["start to first step", "s", "compiled"], rows)
        return

    if args.release:
        use_release(args.release)
    import deepspeed

    harness.match_deepspeed_to_the_instruction_set()
    workloads.join_a_job_of_one("gloo")
    # An all-reduce between CPU ranks, which neither contender needs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if args.first_step:
        engine = start(2, "float32" if args.first_step == "hostadam" else None)
        backward(engine)
        engine.step()
    else:
        harness.print_table(["engine.step()", "ms", "speed"], compare(args.stage, args.rounds))


if __name__ == "__main__":
    main()
