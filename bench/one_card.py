"""Fine-tunes a model of the shape of Llama 3 8B under Trainer, on one GPU capped at 24 GiB.

It takes the options that `hostadam plan` gives for that card and 64 GB of RAM, clips and
accumulates, and fails unless the job learns within both limits. The weights are random.
"""

import harness  # isort: skip

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import hostadam
from hostadam._cli import plan, sizing
from hostadam._cli.quantities import GIB, gib

CARD_BYTES, HOST_BYTES = 24 * GIB, 64 * GIB
STEPS, MICRO_BATCHES = 4, 2
LLAMA_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
}
TOY = {name: max(value // 64, 2) for name, value in LLAMA_8B.items()}


def planned(folder: str) -> dict[str, Any]:
    config = transformers.LlamaConfig(**LLAMA_8B, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    plan.add_arguments(parser := argparse.ArgumentParser())
    machine = ["--gpu-memory", str(CARD_BYTES), "--host-memory", str(HOST_BYTES)]
    return plan.plan(parser.parse_args([folder, *machine]))


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def train(shape: dict[str, Any], folder: str, clock: Clock) -> Any:
    """Every micro-batch is the same sequence, of the model's whole context."""
    config = transformers.LlamaConfig(**shape, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (config.max_position_embeddings,))
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        gradient_checkpointing=True,
        max_grad_norm=1.0,
        learning_rate=2e-5,
        bf16=True,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    arguments._n_gpu = 1  # Trainer would spread each batch over all the GPUs that it sees.
    samples: Any = [{"input_ids": tokens, "labels": tokens}] * (STEPS * MICRO_BATCHES)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[clock])
    trainer.train()
    return trainer


def measure(is_toy: bool, folder: str) -> tuple[list[list[str]], bool]:
    """Returns the rows of the table, and whether the job has passed."""
    free, total = torch.cuda.mem_get_info()
    answer = planned(folder)
    best, available = answer["best"], harness.proc_bytes("MemAvailable", "/proc/meminfo")
    if not is_toy and (total < 0.95 * CARD_BYTES or available < best["host_bytes"] + 4 * GIB):
        return [["skipped", f"the GPU has {gib(total)} GiB, and the host {gib(available)}"]], True
    # CUDA's own memory is a part of the card too.
    torch.cuda.set_per_process_memory_fraction(min((CARD_BYTES - (total - free)) / total, 1.0))
    hostadam.enable(**{name: best[name] for name in sizing.Choice._fields if name != "sharding"})
    trainer = train(TOY if is_toy else LLAMA_8B, folder, clock := Clock())

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    trainer.optimizer.synchronize()
    updates = trainer.optimizer.updated_elements / trainer.model.num_parameters()
    held = trainer.optimizer.stats()["host_bytes"]["total"]
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    rows = [
        ["command", answer["command"]],
        ["loss", f"{losses[0]:.3f} to {losses[-1]:.3f}"],
        ["updates of each parameter", f"{updates:g} in {STEPS} steps"],
        ["the last iteration", f"{clock.times[-1] - clock.times[-2]:.2f} s"],
        ["peak GPU GiB, with activations", gib(torch.cuda.max_memory_allocated())],
        ["host GiB, planned for 8B", gib(best["host_bytes"])],
        ["host GiB, held by the optimizer", gib(held)],
        ["host GiB, the process at its peak", gib(resident)],
    ]
    return rows, losses[-1] < losses[0] and updates == STEPS and resident < HOST_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model, for the simulated GPU")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; without one, use scripts/simulate and --toy")
    with tempfile.TemporaryDirectory() as folder:
        rows, has_passed = measure(args.toy, folder)
    if args.json:
        args.json.write_text(json.dumps(rows))
    harness.print_table(["8B on one card", "result"], rows)
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
