"""The peak anonymous memory of a resumed run beside that of an unbroken one, under each framework.

The model is on the CPU, and each run is a process of its own. No run
saves while it is measured, since a save can take more memory than either.
"""

import harness  # isort: skip

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import hostadam

WIDTH, LAYERS = 1024, 64


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"loss": self.layers(x).square().mean()}


def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(1, WIDTH))["loss"].backward()
        optimizer.step()


def with_trainer(folder: str, mode: str) -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4 if mode == "resumed" else 2,
        save_strategy="steps" if mode == "save" else "no",
        disable_tqdm=True,
    )
    data = [{"x": row} for row in torch.ones(64, WIDTH)]
    trainer = Trainer(
        Model(), arguments, train_dataset=data, optimizer_cls_and_kwargs=(hostadam.AdamW, {})
    )
    trainer.train(resume_from_checkpoint=mode == "resumed")


def with_accelerate(folder: str, mode: str) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    model, optimizer = accelerator.prepare(model, hostadam.AdamW(model.parameters()))
    if mode == "resumed":
        accelerator.load_state(folder)
    train(model, optimizer)
    if mode == "save":
        accelerator.save_state(folder)


def with_lightning(folder: str, mode: str) -> None:
    import lightning

    class Task(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: Tensor) -> Any:
            return self.model(batch)

        def configure_optimizers(self) -> hostadam.AdamW:
            return hostadam.AdamW(self.parameters())

    path, resumes = f"{folder}/last.ckpt", mode == "resumed"
    trainer = lightning.Trainer(accelerator="cpu", max_steps=4 if resumes else 2, barebones=True)
    data: Any = torch.ones(8, WIDTH)
    trainer.fit(Task(), torch.utils.data.DataLoader(data), ckpt_path=path if resumes else None)
    if mode == "save":
        trainer.save_checkpoint(path)


def with_distributed_checkpoint(folder: str, mode: str) -> None:
    from torch.distributed.checkpoint import state_dict, state_dict_loader, state_dict_saver

    model = Model()
    optimizer = hostadam.AdamW(model.parameters())
    if mode == "resumed":
        saved = state_dict.get_optimizer_state_dict(model, optimizer)
        state_dict_loader.load(saved, checkpoint_id=folder)
        state_dict.set_optimizer_state_dict(model, optimizer, saved)
    train(model, optimizer)
    if mode == "save":
        saved = state_dict.get_optimizer_state_dict(model, optimizer)
        state_dict_saver.save(saved, checkpoint_id=folder)


RUNS: dict[str, Callable[[str, str], None]] = {
    "Trainer": with_trainer,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "torch.distributed.checkpoint": with_distributed_checkpoint,
}


def peak_bytes(name: str, folder: str, mode: str) -> int:
    """Linux keeps no peak of the anonymous memory alone, so this process samples the other."""
    peak, command = 0, [sys.executable, __file__, "--run", name, folder, mode]
    # The harness asks for huge pages, which would keep glibc from behaving as it does for users.
    environment = {**os.environ, "THP_MEM_ALLOC_ENABLE": "0"}
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as run:
        while run.poll() is None:
            with contextlib.suppress(StopIteration):  # It has ended meanwhile.
                peak = max(peak, harness.proc_bytes("RssAnon", f"/proc/{run.pid}/status"))
            time.sleep(0.002)
    if run.returncode != 0:
        raise subprocess.CalledProcessError(run.returncode, command)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    if run := parser.parse_args().run:
        RUNS[run[0]](*run[1:])
        return
    rows = []
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            _, unbroken, resumed = (
                peak_bytes(name, folder, m) for m in ("save", "whole", "resumed")
            )
        rows.append([name, str(unbroken >> 20), str(resumed >> 20), f"{resumed / unbroken:.2f}x"])
    harness.print_table(["peak anonymous MiB", "unbroken", "resumed", "ratio"], rows)


if __name__ == "__main__":
    main()
