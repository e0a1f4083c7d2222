"""Keeps frameworks from replacing a hostadam optimizer, dropping its settings or moving its state
to the GPU. No framework is imported, and other optimizers are treated as before.

Importing each module below adds its rows to the patch table.
"""

from hostadam._frameworks import (
    distributed_checkpoint,
    fsdp1,
    grad_scaler,
    hugging_face,
    lightning,
    overlap_patches,
    table,
    takeover,
    trainer_arguments,
    zero_redundancy,
)
from hostadam._frameworks.deepspeed import deferred_op, engine
from hostadam._optim import attach

__all__ = [
    "deferred_op",
    "distributed_checkpoint",
    "engine",
    "fsdp1",
    "grad_scaler",
    "hugging_face",
    "lightning",
    "overlap_patches",
    "takeover",
    "trainer_arguments",
    "zero_redundancy",
]

attach.on_each_optimizer(lambda: table.apply(table.When.FIRST_OPTIMIZER))
