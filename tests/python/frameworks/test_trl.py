"""TRL's own commands, from YAML files, on one GPU. `pytest -rP` shows their peak GPU memory."""

import json
import sys
from pathlib import Path

import pytest

import front_ends
from front_ends import PARAMETERS, Run, execute, hostadam_run, write_config

pytestmark = pytest.mark.frameworks

FLAGS = ["--overlap", "--offload-gradients"]
# The first job is unedited, and the second has one changed line and `optim_args`.
STOCK = {
    "sft": {"dtype": "bfloat16", "optim": "paged_adamw_8bit"},
    "dpo": {"dtype": "float32", "bf16": False, "optim": "adamw_torch"},
}
EDITS = {"sft": {}, "dpo": {"optim": "hostadam", "optim_args": "state_dtype=float32"}}
# Most of a run's time is its imports, so the stock runs and then the resumed ones share a process.
SEVERAL_RUNS = """
import gc, json, runpy, sys
for stage, config in json.loads(sys.argv[1]):
    if "-from-" in config:
        import hostadam
        hostadam.enable(overlap=True, offload_gradients=True)
    sys.argv[1:] = ["--config", config]
    runpy.run_module(f"trl.scripts.{stage}", run_name="__main__")
    gc.collect()
    print("end of the run", flush=True)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("trl")
    folder, found = tmp_path_factory.mktemp("trl"), {}
    front_ends.write_model_and_data(folder)

    def config(stage, name, **settings):
        settings = {
            "dataset_name": stage,
            "attn_implementation": "eager",
            **STOCK[stage],
            **settings,
        }
        return write_config(folder, f"{stage}-{name}", **settings)

    others = [(stage, config(stage, "stock")) for stage in STOCK]
    for stage, edits in EDITS.items():
        command = [Path(sys.executable).with_name("trl"), stage, "--config"]
        output = execute(folder, [*hostadam_run(*FLAGS), *command, config(stage, "ours", **edits)])
        found[f"{stage}-ours"] = Run(folder / f"{stage}-ours", output)
        for source in ("ours", "stock"):
            start = {"resume_from_checkpoint": f"{stage}-{source}/checkpoint-2"}
            others.append((stage, config(stage, f"from-{source}", **edits, **start)))
    output = execute(folder, [sys.executable, "-c", SEVERAL_RUNS, json.dumps(others)])
    for (_, file), text in zip(others, output.split("end of the run")[:-1], strict=True):
        found[Path(file).stem] = Run(folder / Path(file).stem, text)
    return found


@pytest.mark.parametrize(
    ("stage", "replaced", "moment", "share", "saved_bytes"),
    [
        ("sft", "bitsandbytes.optim.adamw.AdamW", "exp_avg_int8", 0.03, 2),
        ("dpo", "Trainer's optim=hostadam", "exp_avg", 1e-3, 8),
    ],
)
def test_the_job_moves_to_hostadam(runs, stage, replaced, moment, share, saved_bytes):
    names = ("stock", "ours", "from-ours", "from-stock")
    stock, ours, resumed, moved_over = (runs[f"{stage}-{name}"] for name in names)
    print(front_ends.peaks(f"trl {stage}", ours, stock))
    assert ours.output.count(f"hostadam: took over {replaced} as hostadam.AdamW") == 1
    for run in (ours, moved_over):
        front_ends.assert_our_kernel_ran(run, moment)
        front_ends.assert_follows(run, stock, share)
    front_ends.assert_resumed_exactly(resumed, ours)
    assert stock.peak_gpu_bytes - ours.peak_gpu_bytes >= saved_bytes * PARAMETERS
