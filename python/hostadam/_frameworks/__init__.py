"""Keeps frameworks from replacing a hostadam optimizer, dropping its settings or moving its state
to the GPU. No framework is imported, and other optimizers are treated as before.

Importing each module below adds its rows to the patch table.
"""

from hostadam._advice import host_memory, meta_parameters, out_of_memory, report
from hostadam._frameworks import (  # noqa: F401
    distributed_checkpoint,
    distributed_load,
    fsdp1,
    grad_scaler,
    hugging_face,
    lightning,
    notice,
    overlap_patches,
    switch,
    takeover,
    trainer_arguments,
    zero_redundancy,
)
from hostadam._frameworks.deepspeed import deferred_op, engine  # noqa: F401
from hostadam._optim import attach

attach.on_each_change(switch.follow)
attach.after_building.extend([meta_parameters.warn, host_memory.check_before_training])
attach.after_each_step.append(report.after_a_step)
# A program that builds our optimizer itself may run out of memory before it gets that far.
out_of_memory.explain_at_exit(on_message=notice.withdraw)
