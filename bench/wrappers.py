"""Times opt.step() on GPT-2 (124M, bf16, clipping on) through each framework's wrapping of it."""

import harness  # isort: skip

from collections.abc import Callable
from typing import Any

import lightning
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hostadam
import workloads

Contender = tuple[torch.nn.Module, Callable[[], object]]


def optimizer_for(model: torch.nn.Module) -> hostadam.AdamW:
    return hostadam.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)


def bare() -> Contender:
    model = workloads.gpt2_model()
    return model, optimizer_for(model).step


def under_lightning() -> Contender:
    class Task(lightning.LightningModule):  # type: ignore[misc]
        def configure_optimizers(self) -> Any:
            return optimizer_for(self)

    task = Task()
    task.model = workloads.gpt2_model()
    trainer = lightning.Trainer(accelerator="cpu", precision="bf16-true", logger=False)
    task.trainer = trainer
    trainer.strategy.connect(task)
    trainer.strategy.setup_optimizers(trainer)
    # Through the trainer, to which the wrapper holds only a weak reference.
    return task.model, lambda: trainer.lightning_module.optimizers().step()


def under_trainer() -> Contender:
    trainer = transformers.Trainer(
        workloads.gpt2_model(),
        transformers.TrainingArguments(use_cpu=True, learning_rate=1e-4, weight_decay=0.01),
        optimizer_cls_and_kwargs=(hostadam.AdamW, {"max_grad_norm": 1.0}),
    )
    return trainer.model, trainer.accelerator.prepare(trainer.create_optimizer()).step


def under_fsdp2() -> Contender:
    workloads.join_a_job_of_one("gloo")
    model = workloads.gpt2_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    return model, optimizer_for(model).step


def main() -> None:
    makers = {
        "bare": bare,
        "Lightning": under_lightning,
        "Trainer": under_trainer,
        "FSDP2": under_fsdp2,
    }
    steps, results = {}, {}
    for name, make in makers.items():
        model, steps[name] = make()
        workloads.loss_of(model).backward()
        steps[name]()
        weight = next(model.parameters()).detach()
        results[name] = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        torch.testing.assert_close(results[name], results["bare"])

    timings = harness.interleave(steps, rounds=41)
    rows = [
        [name, harness.milliseconds(t), f"{harness.median_ratio(t, timings['bare']) - 1:+.0%}"]
        for name, t in timings.items()
    ]
    harness.print_table(["opt.step()", "ms", "over bare"], rows)


if __name__ == "__main__":
    main()
