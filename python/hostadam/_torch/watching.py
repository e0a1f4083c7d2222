"""The private names of torch with which overlap watches a model and its backward."""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hostadam._torch import layouts


def take_function_modes() -> list[Any]:
    """Empties this thread's stack of function modes, and returns it from the bottom up."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def put_function_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def default_device_mode() -> Any:
    """torch keeps this mode at the very bottom of the stack."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """It is several times faster than `parameters(recurse=False)`."""
    return module._parameters


def tensors_within(tensor: Tensor) -> list[Tensor] | None:
    """Returns the tensors that hold the values of one without an address, or None if unknown.

    A meta tensor has none. Nor has one whose storage is freed, as FSDP2's are before an all-gather.
    """
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return [torch._C._functorch.get_unwrapped(tensor)]
    if layouts.is_opaque(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return [] if tensor.is_meta or tensor.untyped_storage().nbytes() == 0 else None


def post_accumulate_hooks(param: Tensor) -> Iterable[Any]:
    return list((param._post_accumulate_grad_hooks or {}).values())


def version(tensor: Tensor) -> int | None:
    """Counts the in-place changes that torch has seen. An inference tensor has no count."""
    return None if tensor.is_inference() else int(tensor._version)


def shares_its_storage(tensor: Tensor) -> bool:
    # The tensor has one reference, and the storage's Python object another.
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def is_held_elsewhere(holder: dict[str, Any], key: str) -> bool:
    """Whether anything but `holder[key]` may lead to that tensor's memory."""
    # The holder has one reference, and the argument another.
    if sys.getrefcount(holder[key]) > 2:
        return True
    value = holder[key]
    if hasattr(value, "_local_tensor") and sys.getrefcount(value._local_tensor) > 2:
        return True
    part = getattr(value, "_local_tensor", value)
    return type(part) is not Tensor or part.layout != torch.strided or shares_its_storage(part)


def current_backward() -> int:
    """Returns a number for the backward call that this thread is working for, or -1."""
    return int(torch._C._current_graph_task_id())


def is_in_nested_backward() -> bool:
    """Whether an autograd function has started this backward, as reentrant checkpointing does."""
    frame: FrameType | None = sys._getframe()
    is_above_the_engine = False
    while frame is not None:
        if is_above_the_engine and frame.f_globals.get("__name__") == "torch.autograd.function":
            return True
        is_above_the_engine |= frame.f_code.co_name == "_engine_run_backward"
        frame = frame.f_back
    return False


def at_the_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
