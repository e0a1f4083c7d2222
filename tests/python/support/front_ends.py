"""A tiny fine-tuning job for the real front ends, and what a run of it leaves behind."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from help_text import TEXT

STEPS = 4
PARAMETERS = 2_230_016
TRAINING_ARGUMENTS = {
    "model_name_or_path": "model",
    "max_steps": STEPS,
    "save_steps": STEPS // 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-4,
    "adam_beta1": 0.8,
    "weight_decay": 0.1,
    "report_to": "none",
    "disable_tqdm": True,
    "skip_memory_metrics": False,
}
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "DS_ACCELERATOR": "cuda",
    "DS_SKIP_CUDA_CHECK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Trainer's memory tracker reports these, and the sum is the peak of `train()`.
_MEMORY = [
    "before_init_mem_gpu",
    "init_mem_gpu_alloc_delta",
    "train_mem_gpu_alloc_delta",
    "train_mem_gpu_peaked_delta",
]


def write_model_and_data(folder):
    """Writes a random Llama over bytes to `model`, and prompts to `sft` and `dpo`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = {"eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokens), num_hidden_layers=2, eos_token_id=256, **sizes)
    model = LlamaForCausalLM(config).bfloat16()
    assert model.num_parameters() == PARAMETERS
    model.save_pretrained(folder / "model")

    text = " ".join(TEXT.split())
    pairs = [(text[i : i + 8], text[i + 8 : i + 24]) for i in range(0, 16 * 24, 24)]
    rows = {
        "sft": [{"prompt": prompt, "completion": answer} for prompt, answer in pairs],
        "dpo": [{"prompt": p, "chosen": answer, "rejected": answer.upper()} for p, answer in pairs],
    }
    for stage, examples in rows.items():
        (folder / stage).mkdir()
        (folder / stage / "train.json").write_text(json.dumps(examples))


def write_config(folder, name, **settings):
    """Returns the name of a YAML file whose run writes to the folder `name`."""
    import yaml

    config = {**TRAINING_ARGUMENTS, "output_dir": name, **settings}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return f"{name}.yaml"


def hostadam_run(*flags):
    return [sys.executable, "-m", "hostadam", "run", *flags, "--"]


def execute(folder, command, gpus=1, **environment):
    """Returns all that the command printed."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(visible[:gpus]))
    result = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, **_ENVIRONMENT, "HF_HOME": str(folder / "cache"), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-15000:]
    return result.stdout


class Run(NamedTuple):
    folder: Path
    output: str

    @property
    def _checkpoint(self):
        return self.folder / f"checkpoint-{STEPS}"

    @property
    def losses(self):
        history = json.loads((self._checkpoint / "trainer_state.json").read_text())["log_history"]
        return torch.tensor([entry["loss"] for entry in history], dtype=torch.float64)

    @property
    def optimizer(self):
        """The state dict that was saved after the last step."""
        if (file := self._checkpoint / "optimizer.pt").exists():
            return torch.load(file, map_location="cpu")
        (file,) = self._checkpoint.glob("*/*optim_states.pt")
        saved = torch.load(file, map_location="cpu", weights_only=False)
        return saved["optimizer_state_dict"]["optimizer_state_dict"]

    @property
    def peak_gpu_bytes(self):
        return sum(int(re.search(rf"'{key}': (-?\d+)", self.output)[1]) for key in _MEMORY)


def assert_our_kernel_ran(run, moment="exp_avg"):
    """Only hostadam writes this format, and its state holds all the steps of every parameter."""
    saved = run.optimizer
    assert "hostadam_format" in saved["param_groups"][0]
    states = saved["state"].values()
    assert {float(state["step"]) for state in states} == {STEPS}
    sizes = [state.get(moment, state.get("exp_avg")).numel() for state in states]
    assert sum(sizes) == PARAMETERS
    # Small weights have float moments in every format, and so may the embedding.
    pairs = zip(states, sizes, strict=True)
    assert sum(moment not in state for state, size in pairs if size >= 4096) <= 1
    assert all(state.get(moment, state.get("exp_avg")).any() for state in states)
    assert "was taken over" not in run.output


def assert_follows(run, stock, share):
    """The losses differ by at most this share of what the stock run has learned."""
    assert "hostadam_format" not in stock.optimizer["param_groups"][0]
    learned = (stock.losses.max() - stock.losses.min()).item()
    assert learned > 0.05
    torch.testing.assert_close(run.losses, stock.losses, rtol=0, atol=share * learned)


def assert_resumed_exactly(resumed, whole):
    torch.testing.assert_close(resumed.losses, whole.losses, rtol=0, atol=0)
    torch.testing.assert_close(resumed.optimizer["state"], whole.optimizer["state"], rtol=0, atol=0)


def peaks(job, run, stock):
    ours, theirs = (one.peak_gpu_bytes / PARAMETERS for one in (run, stock))
    error = (run.losses - stock.losses).abs().max().item()
    return (
        f"{job}: peak GPU memory {ours:.1f} bytes a parameter, stock {theirs:.1f}; "
        f"losses within {error:.1e}"
    )
