"""`axolotl train` on one GPU, from a YAML file. scripts/check_front_ends.py runs this."""

import importlib.util

import pytest

import front_ends
from front_ends import TRAINING_ARGUMENTS, Run, execute, hostadam_run, write_config

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(
        not importlib.util.find_spec("axolotl"), reason="needs scripts/check_front_ends.py"
    ),
]

SETTINGS = {
    "base_model": "model",
    "datasets": [{"path": "sft/train.json", "type": "completion", "field": "completion"}],
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
    "sequence_len": 32,
    "micro_batch_size": TRAINING_ARGUMENTS["per_device_train_batch_size"],
    "optimizer": "adamw_torch_fused",
    "warmup_steps": 0,
    "bf16": True,
}
# Otherwise axolotl asks for expandable segments, which the simulated driver lacks.
ENVIRONMENT = {"PYTORCH_ALLOC_CONF": "", "PYTORCH_CUDA_ALLOC_CONF": ""}


def test_the_job_moves_to_hostadam(tmp_path, capsys, flags):
    front_ends.write_model_and_data(tmp_path)

    def run(name, prefix=()):
        command = [*prefix, "axolotl", "train", write_config(tmp_path, name, **SETTINGS)]
        return Run(tmp_path / name, execute(tmp_path, command, **ENVIRONMENT))

    stock, ours = run("stock"), run("ours", hostadam_run(*flags))
    with capsys.disabled():
        print(f"\naxolotl train: losses within {(ours.losses - stock.losses).abs().max():.1e}")
    front_ends.assert_our_kernel_ran(ours, "exp_avg_int8" if "int8" in flags else "exp_avg")
    front_ends.assert_follows(ours, stock, 0.03)
