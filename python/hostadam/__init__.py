"""Adam and AdamW for PyTorch with the optimizer state in host RAM."""

from hostadam import _integrations, deepspeed
from hostadam._integrations.overlap_switch import overlap
from hostadam._optimizer import Adam, AdamW
from hostadam._stock import DeepSpeedCPUAdam, FusedAdam

__all__ = ["Adam", "AdamW", "DeepSpeedCPUAdam", "FusedAdam", "deepspeed", "overlap"]

_integrations.install()
