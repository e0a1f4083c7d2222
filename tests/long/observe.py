"""`observe.py FILE SCRIPT ARGUMENT...` runs a script that trains with Accelerate.

It writes the losses, the peak GPU memory and the work of our kernel to FILE, since these scripts
keep no such record.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

from hostadam._optim import attach

losses, optimizers = [], []


def backward(self, loss, original=Accelerator.backward, **options):
    losses.append(loss.item())
    return original(self, loss, **options)


def prepare_optimizer(self, optimizer, *more, original=Accelerator.prepare_optimizer, **options):
    optimizers.append(optimizer)
    return original(self, optimizer, *more, **options)


if __name__ == "__main__":
    Accelerator.backward, Accelerator.prepare_optimizer = backward, prepare_optimizer
    record, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
    updated = sum(one.updated_elements for one in map(attach.ours, optimizers) if one)
    peak = torch.cuda.max_memory_allocated()
    record.write_text(json.dumps({"losses": losses, "updated": updated, "peak_bytes": peak}))
