"""What a subclass of tensors that have memory of their own needs to know of torch's calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

# Within this block, each subclass behaves as a plain tensor does. Function modes still run.
unwatched: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
# These hand the memory to another library, whose writes nobody sees.
_LENDERS = {"numpy", "__array__", "__dlpack__"}


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns the arguments that a call of a torch function may write, in nested containers."""
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return args, kwargs
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    if name.startswith("_fused_"):
        return args, kwargs
    if is_in_place or name in _WRITERS or name in _LENDERS:
        # torch.nn.init passes its tensor by keyword.
        return args[:1] or kwargs
    return kwargs.get("out")


def named_devices(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the devices, or the tensors that stand for them, to which a call moves a tensor."""
    if func is Tensor.cpu:
        return ["cpu"]
    given = (*args[1:], *kwargs.values()) if func is Tensor.to else ()
    return [one for one in given if isinstance(one, str | torch.device | Tensor)]
