"""Adam and AdamW for PyTorch with the optimizer state in host RAM."""

# This notes the process's CPUs, which importing torch may change.
from hostadam._host import system as _system  # noqa: F401

# isort: split
from hostadam import deepspeed
from hostadam._frameworks.overlap_switch import overlap
from hostadam._frameworks.switch import disable, enable
from hostadam._optim import adam as _adam
from hostadam._optim import deepspeed_classes as _deepspeed_classes
from hostadam._optim import pickles as _pickles
from hostadam._optim.adam import Adam, AdamW
from hostadam._optim.deepspeed_classes import DeepSpeedCPUAdam, FusedAdam

__all__ = [
    "Adam",
    "AdamW",
    "DeepSpeedCPUAdam",
    "FusedAdam",
    "deepspeed",
    "disable",
    "enable",
    "overlap",
]

_pickles.register_old_modules(_adam, _deepspeed_classes)
