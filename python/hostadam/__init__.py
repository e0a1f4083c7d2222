"""Adam and AdamW for PyTorch with the optimizer state in host RAM."""

from hostadam._optimizer import Adam, AdamW

__all__ = ["Adam", "AdamW"]
