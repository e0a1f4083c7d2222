"""`swift sft` on one GPU. scripts/check_front_ends.py runs this."""

import importlib.util
import json

import pytest

import front_ends
from front_ends import TRAINING_ARGUMENTS, Run, execute, hostadam_run

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(
        not importlib.util.find_spec("swift"), reason="needs scripts/check_front_ends.py"
    ),
]


def test_the_job_moves_to_hostadam(tmp_path, capsys, flags):
    front_ends.write_model_and_data(tmp_path)
    rows = json.loads((tmp_path / "sft/train.json").read_text())
    chats = [{"query": row["prompt"], "response": row["completion"]} for row in rows]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    settings = {**TRAINING_ARGUMENTS, "dataset": "chats.json", "dataloader_num_workers": 0}
    settings.update(model=settings.pop("model_name_or_path"), model_type="llama", template="dummy")
    settings.update(tuner_type="full", torch_dtype="bfloat16", add_version=False, check_model=False)
    arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]

    def run(name, prefix=()):
        command = [*prefix, "swift", "sft", *arguments, "--output_dir", name]
        return Run(tmp_path / name, execute(tmp_path, command, USE_HF="1"))

    stock, ours = run("stock"), run("ours", hostadam_run(*flags))
    with capsys.disabled():
        print(front_ends.peaks("\nswift sft", ours, stock))
    front_ends.assert_our_kernel_ran(ours, "exp_avg_int8" if "int8" in flags else "exp_avg")
    front_ends.assert_follows(ours, stock, 0.03)
