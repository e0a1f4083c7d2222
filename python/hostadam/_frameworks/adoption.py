"""Which of hostadam's classes takes the place of another library's Adam."""

from typing import Any

from hostadam._optim import attach
from hostadam._optim.adam import Adam, AdamW
from hostadam._optim.deepspeed_classes import DeepSpeedCPUAdam, FusedAdam

# Only these exact classes count, since a subclass may step in its own way.
_COUNTERPARTS: dict[str, type[Adam]] = {
    "torch.optim.adam.Adam": Adam,
    "torch.optim.adamw.AdamW": AdamW,
    "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam": DeepSpeedCPUAdam,
    "deepspeed.ops.adam.fused_adam.FusedAdam": FusedAdam,
}


def class_name(optimizer: Any) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def can_adopt(optimizer: Any) -> bool:
    return class_name(optimizer) in _COUNTERPARTS


def adopt(optimizer: Any) -> None:
    attach.adopt(optimizer, _COUNTERPARTS[class_name(optimizer)])
