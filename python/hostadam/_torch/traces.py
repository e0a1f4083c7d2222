"""Reads what a job is doing from the objects and the frames that torch has made for it."""

import gc
import sys
from types import FrameType
from typing import TypeVar

from torch import nn

_Kind = TypeVar("_Kind")


def instances(kind: type[_Kind]) -> list[_Kind]:
    """This walks the whole heap. isinstance would wake every lazy proxy on it."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def live_modules() -> list[nn.Module]:
    """It leaves out those whose constructor has not come as far as torch's."""
    return [module for module in instances(nn.Module) if "_modules" in vars(module)]


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` has returned this module, or its `compile()` has been called."""
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return isinstance(module, wrapper) or vars(module).get("_compiled_call_impl") is not None


def has_checkpointed_activations() -> bool:
    """Whether a live graph has a region of torch.utils.checkpoint, reentrant or not."""
    names = {"_CheckpointFrame", "CheckpointFunctionBackward"}
    return any(kind.__name__ in names for kind in set(map(type, gc.get_objects())))


def runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def module_being_placed(frame: FrameType) -> nn.Module | None:
    """Returns the module that this frame builds, or moves with `to()` or `cuda()`."""
    is_placing = frame.f_code.co_name in ("__init__", "_apply")
    found = frame.f_locals.get("self") if is_placing else None
    return found if issubclass(type(found), nn.Module) else None
