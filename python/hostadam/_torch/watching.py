"""The private names of torch with which overlap watches a model and its backward."""

from collections.abc import Iterable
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
