"""The private names of torch that a tensor subclass without memory of its own needs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

_Subclass = TypeVar("_Subclass", bound=Tensor)

no_torch_function: Any = torch._C._disabled_torch_function_impl
map_only: Callable[..., Any] = _pytree.tree_map_only
leaves = _pytree.tree_leaves

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNDECLARED_VIEWS = ("unsafe_split", "unsafe_split_with_sizes", "_unsafe_view")


class Geometry(NamedTuple):
    """The arguments of `as_strided`."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


def without_memory(
    kind: type[_Subclass], geometry: Geometry, dtype: torch.dtype, device: torch.device
) -> _Subclass:
    tensor = Tensor._make_wrapper_subclass(kind, *geometry, dtype=dtype, device=device)
    # An extension that asks for its address gets an error, and not a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def describe_as(tensor: Tensor, model: Tensor) -> None:
    """Gives a tensor without memory the shape, strides, dtype and device of another."""
    geometry = Geometry(model.shape, model.stride(), int(model.storage_offset()))
    blank = without_memory(type(tensor), geometry, model.dtype, model.device)
    vars(torch._C.TensorBase)["data"].__set__(tensor, blank)


class Operator(NamedTuple):
    """The effects on its arguments that an operator's schema declares."""

    # This is the name without its namespace, its overload and the prefix of a foreach operator.
    name: str
    argument_names: tuple[str, ...]
    written: frozenset[str]
    returns_views: bool
    changes_metadata: bool
    # A foreach operator does the same to each element of its lists.
    is_elementwise_foreach: bool
    is_collective: bool
    # A composite operator is defined by other operators.
    is_composite: bool


@functools.cache
def operator(func: Any) -> Operator:
    schema = func._schema
    namespace, _, name = schema.name.partition("::")
    names = tuple(argument.name for argument in schema.arguments)
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    # The schemas of batch normalization do not mark its statistics.
    written |= {"running_mean", "running_var"}.intersection(names)
    return Operator(
        name.removeprefix("_foreach_"),
        names,
        # The schemas of torch.distributed's own collectives do not mark what they write.
        frozenset(names if namespace == "c10d" else written),
        name in _UNDECLARED_VIEWS
        or any(r.alias_info is not None and not r.alias_info.is_write for r in schema.returns),
        torch.Tag.inplace_view in func.tags,
        # Some of these take one tensor that has a number for each element of the lists.
        name.startswith("_foreach_")
        and not (name.startswith("_foreach_addc") and func._overloadname == "Tensor"),
        "c10d" in namespace,
        torch._C._dispatch_has_kernel(func.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE),
    )


def decomposed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs torch's native definition, where `decompose` would prefer one for its compiler."""
    # Within a subclass's dispatcher, torch would ignore the lazy conjugates that it makes itself.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
        return func._op_dk(_COMPOSITE, *args, **kwargs)


def runs_in_the_background(op: Operator, arguments: dict[str, Any]) -> bool:
    """Whether this is a call of torch.distributed that its caller waits for later."""
    is_point_to_point = op.is_collective and op.name in ("send", "recv_", "recv_any_source_")
    may_be_async = op.is_collective and "async_op" in op.argument_names
    return is_point_to_point or (may_be_async and arguments.get("async_op", True))


def wait_for_collective(result: Any) -> None:
    """Orders the current stream after the collective that has returned `result`."""
    for leaf in leaves(result):
        if isinstance(leaf, torch.ScriptObject):
            torch.distributed.Work.unbox(leaf).wait()
        elif isinstance(leaf, Tensor):
            torch.ops._c10d_functional.wait_tensor(leaf)
