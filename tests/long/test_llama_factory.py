"""`llamafactory-cli train` on one GPU, from YAML files. scripts/check_front_ends.py runs this."""

import importlib.util
import json

import pytest

import front_ends
from front_ends import PARAMETERS, Run, execute, hostadam_run, write_config

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(
        not importlib.util.find_spec("llamafactory"), reason="needs scripts/check_front_ends.py"
    ),
]

DATASETS = {
    "sft": {"columns": {"prompt": "prompt", "query": None, "response": "completion"}},
    "dpo": {
        "ranking": True,
        "columns": {"prompt": "prompt", "query": None, "chosen": "chosen", "rejected": "rejected"},
    },
}
# As in LLaMA-Factory's two ZeRO-3 examples, there is no `optimizer` block.
ZERO3 = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto"),
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping"], "auto"),
    "zero_allow_untested_optimizer": True,
    "bf16": {"enabled": "auto"},
}
STAGE = {
    **dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], "auto"),
    "stage3_param_persistence_threshold": "auto",
    "stage3_gather_16bit_weights_on_model_save": True,
    "stage": 3,
}
OFFLOAD = {
    f"offload_{what}": {"device": "cpu", "pin_memory": True} for what in ("optimizer", "param")
}
# Each job has its stock settings, its edits, the flags, and the GPU bytes a parameter to be saved.
JOBS = {
    "paged-8bit": (
        {"optim": "paged_adamw_8bit", "pure_bf16": True},
        {},
        ["--overlap", "--state-dtype", "int8"],
        2,
    ),
    "optim-hostadam": (
        {"bf16": True},
        {"optim": "hostadam", "optim_args": "state_dtype=bfloat16"},
        [],
        8,
    ),
    "zero3": ({"bf16": True, "deepspeed": "zero3.json"}, {}, [], 8),
    "zero3-offload": ({"bf16": True, "deepspeed": "zero3-offload.json"}, {}, ["--overlap"], 0),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-factory")
    front_ends.write_model_and_data(folder)
    files = {
        "dataset_info": {k: {"file_name": f"{k}/train.json", **v} for k, v in DATASETS.items()},
        "zero3": {**ZERO3, "zero_optimization": STAGE},
        "zero3-offload": {**ZERO3, "zero_optimization": {**STAGE, **OFFLOAD}},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("stage", DATASETS)
def test_the_job_moves_to_hostadam(folder, capsys, stage, job):
    settings, edits, flags, saved_bytes = JOBS[job]
    common = {"stage": stage, "dataset": stage, "dataset_dir": ".", "template": "empty"}
    common.update(do_train=True, finetuning_type="full", flash_attn="disabled", **settings)
    # OPTIM_TORCH asks for expandable segments, which the simulated driver lacks.
    environment = {"FORCE_TORCHRUN": str(int("deepspeed" in settings)), "OPTIM_TORCH": "0"}

    def run(name, prefix=(), **more):
        name = f"{stage}-{job}-{name}"
        command = ["llamafactory-cli", "train", write_config(folder, name, **common, **more)]
        return Run(folder / name, execute(folder, [*prefix, *command], **environment))

    def resumed(source):
        start = {"resume_from_checkpoint": str(source.folder / "checkpoint-2")}
        return run(f"from-{source.folder.name}", hostadam_run(*flags), **edits, **start)

    stock, ours = run("stock"), run("ours", hostadam_run(*flags), **edits)
    with capsys.disabled():
        print(front_ends.peaks(f"\nllamafactory-cli {stage}, {job}", ours, stock))
    assert ours.output.count("hostadam: took over") == 1
    for one in (ours, resumed(stock)):
        front_ends.assert_our_kernel_ran(one, "exp_avg_int8" if "int8" in flags else "exp_avg")
        front_ends.assert_follows(one, stock, 0.03)
    front_ends.assert_resumed_exactly(resumed(ours), ours)
    assert stock.peak_gpu_bytes - ours.peak_gpu_bytes >= saved_bytes * PARAMETERS
