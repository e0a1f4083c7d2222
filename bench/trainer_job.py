"""One measurement of whole_job.py: a full fine-tune under an unchanged transformers Trainer.

It has bf16 weights, gradient checkpointing and clipping, and writes its figures as JSON. The
weights are random, and every micro-batch is the same sequence.
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import activity
import harness
from job_contenders import (
    ALL_LAYERS,
    CONTENDERS,
    HEADS,
    KEY_HEADS,
    LEARNING_RATE,
    MLP_WIDTH,
    VOCABULARY,
    WIDTH,
)

SIMULATOR: Any = sys.modules.get("simulated_gpu")
IS_TIMED = SIMULATOR is not None and SIMULATOR.CARD is not None


class Clock(TrainerCallback):  # type: ignore[misc]
    """Notes the end of each step. It waits for nothing, so each step pays for what the one before
    it has left to do. The first step is not timed, since it allocates the state."""

    def __init__(self, timed_steps: int, shows_timeline: bool) -> None:
        self.ends: list[float] = []
        self._timed_steps, self._shows_timeline = timed_steps, shows_timeline
        # What would disturb the timed steps gets one more step to itself.
        self.recorded_steps = timed_steps if IS_TIMED and not shows_timeline else 1
        self.steps = 1 + timed_steps + (not IS_TIMED or shows_timeline)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.monotonic())
        if len(self.ends) == self.steps - self.recorded_steps:
            self._recorder = (
                activity.SimulatorRecorder(SIMULATOR) if IS_TIMED else activity.ProfilerRecorder()
            )
            self._sampler = activity.Sampler() if self._shows_timeline else None
            self._start = time.monotonic()
        elif len(self.ends) == self.steps:
            self._activity = self._recorder.stop()

    def report(self) -> dict[str, Any]:
        found, start, end = self._activity, self._start, self.ends[-1]
        seconds = (self.ends[self._timed_steps] - self.ends[0]) / self._timed_steps
        busy = activity.busy_seconds(found.compute, [start, end]).item() / self.recorded_steps
        return {
            "seconds": seconds,
            "busy": busy / seconds,
            "downloaded_bytes": found.downloaded_bytes / self.recorded_steps,
            "uploaded_bytes": found.uploaded_bytes / self.recorded_steps,
            "timeline": self._sampler and self._sampler.timeline(found, start, end),
        }


def llama(layers: int, shrink: int) -> Any:
    config = LlamaConfig(
        vocab_size=VOCABULARY * layers // ALL_LAYERS // shrink,
        hidden_size=WIDTH // shrink,
        intermediate_size=MLP_WIDTH // shrink,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)


def join_a_job_of_one() -> None:
    """With one rank NCCL copies within the GPU. So does torch's fake backend, and gloo does not."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    backend = "fake" if IS_TIMED else "nccl"
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def cap_the_card(gib: float) -> None:
    """CUDA's own memory is a part of the card too."""
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min((gib * 2**30 - (total - free)) / total, 1.0))


def train(job: dict[str, Any], model: Any, clock: Clock, folder: str) -> Any:
    more = CONTENDERS[job["contender"]].arguments(model)
    optimizers = more.pop("optimizer", None), None
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=job["micro_batches"],
        gradient_checkpointing=True,
        max_grad_norm=1.0,
        learning_rate=LEARNING_RATE,
        bf16=True,
        max_steps=clock.steps,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **more,
    )
    ids = torch.randint(model.config.vocab_size, (job["tokens"],))
    sample = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    samples: Any = [sample] * (clock.steps * job["micro_batches"])
    trainer = Trainer(
        model, arguments, train_dataset=samples, callbacks=[clock], optimizers=optimizers
    )
    trainer.train()
    return trainer


def check(trainer: Any, is_ours: bool, updates: int) -> None:
    """A contender that has skipped its updates must not pass for a fast one."""
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    norms = torch.tensor([float(entry["grad_norm"]) for entry in steps])
    if not norms.isfinite().all():
        raise RuntimeError(f"the gradient norms were {norms.tolist()}")
    # The timed GPU makes its losses up.
    if not IS_TIMED and not steps[-1]["loss"] < steps[0]["loss"]:
        raise RuntimeError(f"the loss went from {steps[0]['loss']} to {steps[-1]['loss']}")
    optimizer = getattr(trainer.model_wrapped, "basic_optimizer", trainer.optimizer)
    if is_ours and optimizer.updated_elements < updates:
        raise RuntimeError(f"hostadam did {optimizer.updated_elements} updates of {updates}")


def measure(job: dict[str, Any], folder: str) -> dict[str, Any]:
    contender = CONTENDERS[job["contender"]]
    torch.manual_seed(0)
    if contender.is_distributed:
        join_a_job_of_one()
    if job["gpu_gib"]:
        cap_the_card(job["gpu_gib"])
    model = llama(job["layers"], job["shrink"])
    parameters, resident = model.num_parameters(), harness.proc_bytes("VmRSS")
    if job["folds"]:
        import folding

        folding.Folding(model)
    trainer = train(job, model, clock := Clock(job["steps"], job["timeline"]), folder)
    check(trainer, contender.flags is not None, clock.steps * parameters)

    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident
    return {
        "parameters": parameters,
        "gpu_bytes": torch.cuda.max_memory_allocated(),
        "host_bytes": trainer.optimizer.stats()["host_bytes"]["total"]
        if job["folds"]
        else host_bytes,
        **clock.report(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(sys.argv[1]), output)))
