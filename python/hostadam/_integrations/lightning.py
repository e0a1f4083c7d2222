"""Lightning moves all optimizer state to the GPU after loading a checkpoint."""

from types import ModuleType
from typing import Any

from hostadam._integrations.patching import Function, around, ours

# Where the function is defined and where it is imported by name, under both package names.
MODULES = (
    "lightning.fabric.utilities.optimizer",
    "lightning.pytorch.strategies.strategy",
    "lightning_fabric.utilities.optimizer",
    "pytorch_lightning.strategies.strategy",
)


def patch(module: ModuleType) -> None:
    @around(module, "_optimizer_to_device")
    def stay_on_the_host(move: Function, optimizer: Any, device: Any) -> None:
        if ours(optimizer) is None:
            move(optimizer, device)
