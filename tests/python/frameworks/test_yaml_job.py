"""The example of a job that cannot be edited, started as its docstring says."""

import json
import sys
from pathlib import Path

import pytest
import torch

from front_ends import execute, hostadam_run

ROOT = Path(__file__).parents[3]
RANKS = min(torch.cuda.device_count(), 2)

pytestmark = pytest.mark.frameworks


def launch(config, prefix, **environment):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*prefix, *torchrun, *rendezvous, ROOT / "examples/yaml_trainer.py", config]
    return execute(config.parent, command, gpus=RANKS, **environment)


def test_the_yaml_job_moves_to_hostadam_with_no_edit(tmp_path):
    import yaml

    config = yaml.safe_load((ROOT / "examples/yaml_trainer.yaml").read_text())
    assert config["optim"] == "paged_adamw_32bit"

    def run(name, *prefix, **environment):
        folder = tmp_path / name
        zero = str(ROOT / config["deepspeed"])
        changes = {"output_dir": str(folder), "max_steps": 4, "deepspeed": zero}
        path = tmp_path / f"{name}.yaml"
        path.write_text(yaml.safe_dump({**config, **changes}))
        output = launch(path, prefix, **environment)
        history = json.loads((folder / "checkpoint-4/trainer_state.json").read_text())
        (file,) = folder.glob("checkpoint-4/*/*rank_0_*optim_states.pt")
        saved = torch.load(file, weights_only=False)["optimizer_state_dict"]
        return output, [entry["loss"] for entry in history["log_history"]], saved

    extensions = tmp_path / "extensions"
    output, losses, ours = run("ours", *hostadam_run(), TORCH_EXTENSIONS_DIR=str(extensions))
    _, stock_losses, stock = run("stock")

    assert output.count("hostadam: took over the config's adamw") == 1
    assert not list(extensions.glob("**/*adam*"))
    assert (ours["zero_stage"], ours["partition_count"]) == (3, RANKS)
    ours, stock = ours["optimizer_state_dict"], stock["optimizer_state_dict"]
    assert "hostadam_format" in ours["param_groups"][0]
    assert losses == pytest.approx(stock_losses, rel=1e-3)
    for key in ("exp_avg", "exp_avg_sq"):
        a, b = ours["state"][0][key], stock["state"][0][key]
        torch.testing.assert_close(a, b, rtol=0, atol=0.02 * b.abs().max().item())
