"""Decides how loudly hostadam speaks about an optimizer."""

import logging
import os
import weakref
from typing import Any

import torch.distributed as dist

_log = logging.getLogger("hostadam")
_unseen: "weakref.WeakSet[Any]" = weakref.WeakSet()


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def speak_up_about(optimizer: Any) -> None:
    """The user has no code that could ask this optimizer for its statistics."""
    _unseen.add(optimizer)


def level_for(optimizer: Any) -> int:
    """A warning shows with no logging set up."""
    return logging.WARNING if optimizer in _unseen else logging.INFO


def say(message: str, level: int = logging.WARNING) -> None:
    """Logs one line for the whole job."""
    if rank_and_world_size()[0] == 0:
        _log.log(level, "hostadam: %s", message)


def is_heard(level: int) -> bool:
    return _log.isEnabledFor(level) and rank_and_world_size()[0] == 0
