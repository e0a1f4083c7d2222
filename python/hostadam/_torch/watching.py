"""The private names of torch with which overlap watches a model and its backward."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hostadam._torch import holders, layouts, traces

_PROPERTIES = (
    "shape dtype device ndim layout grad grad_fn requires_grad is_leaf is_cuda is_cpu nbytes"
)
_METHODS = "size dim numel stride element_size is_contiguous is_floating_point"
READS_NO_VALUE = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [Tensor.grad.__set__]  # type: ignore[union-attr]
)
GLOBAL_HOOK_WARNING = r"Using `torch\.compile\(module\)` when there"
_CALL_OF_A_MODULE = nn.Module._call_impl.__code__

no_torch_functions = torch._C.DisableTorchFunction
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def has_own_torch_function(kind: Any) -> bool:
    found = kind.__torch_function__
    return kind is not Tensor and found is not torch._C._disabled_torch_function_impl


def is_within_backward() -> bool:
    return backward_id() != -1


def keywords_of_an_outermost_call() -> dict[str, Any] | None:
    """For a global forward hook, which torch gives no keywords. None within another module."""
    own, frame = None, sys._getframe().f_back
    while frame is not None:
        if frame.f_code is _CALL_OF_A_MODULE:
            if own is not None:
                return None
            own = frame
        frame = frame.f_back
    return {} if own is None else own.f_locals.get("kwargs", {})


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


def post_accumulate_hooks(param: Tensor) -> dict[int, Any]:
    """Returns the live dictionary. torch calls the hooks in the order of their insertion."""
    return param._post_accumulate_grad_hooks or {}


def fsdp2_records() -> dict[int, Any]:
    """Returns what FSDP2 keeps about each sharded parameter, by the id of that parameter."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    kind = getattr(module, "FSDPParam", None)
    records = traces.instances(kind) if kind else []
    return {id(getattr(record, "sharded_param", None)): record for record in records}


def fsdp2_flat_shards(record: Any, storage: int) -> list[Tensor]:
    """Returns the further tensors through which FSDP2 reads a shard that has this storage."""
    flat = getattr(record, "_sharded_param_data", None)
    if flat is None or layouts.unreadable(flat) or holders.storage_id(flat) != storage:
        return []
    return [flat] if flat._base is None else [flat, flat._base]
