"""The tensor that `.grad` holds while its values are on the host.

It behaves as the tensor that it stands for. The operations that training loops use are served on
the host. Any other runs on a temporary copy on the gradient's device.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hostadam._overlap.gradient_view import GradientView, log_the_first_slow_use
from hostadam._overlap.host_gradient import HostGradient
from hostadam._torch import dispatch, watching
from hostadam._torch.dispatch import Operator


class OffloadedGradient(GradientView):
    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _run(func, dispatch.operator(func), args, kwargs or {})


def _on_host(value: Any) -> HostGradient | None:
    return value.on_host if type(value) is OffloadedGradient else None


class _Numbers:
    """Reads a factor on a GPU once, however many gradients it is applied to."""

    def __init__(self) -> None:
        self._last: tuple[Callable[[], Any], int | None, float] = lambda: None, None, 0.0

    def read(self, value: Any) -> float | None:
        """Returns None for anything but a real number or a plain tensor that holds one."""
        if isinstance(value, int | float):
            return float(value)
        if type(value) is not Tensor or value.numel() != 1 or value.is_complex():
            return None
        if value.is_cpu:
            return float(value)
        tensor, version, number = self._last
        if tensor() is not value or version is None or version != watching.version(value):
            number = float(value)
            self._last = weakref.ref(value), watching.version(value), number
        return number


_numbers = _Numbers()


def _serve_in_place(name: str, tensor: Any, others: Sequence[Any], options: Any) -> bool:
    """Returns false, having done nothing, unless the host can do this without the values."""
    if (gradient := _on_host(tensor)) is None:
        return False
    if name == "zero_":
        gradient.clear()
        return True
    if name in ("mul_", "div_") and not options.get("rounding_mode"):
        if (number := _numbers.read(others[0])) is None or (name == "div_" and number == 0):
            return False
        gradient.multiply(number if name == "mul_" else 1 / number)
        return True
    if name != "add_" or type(values := others[0]) is not Tensor or values.layout != torch.strided:
        return False
    size, stride, _ = gradient.geometry
    fits = (values.shape, values.dtype, values.device) == (size, tensor.dtype, tensor.device)
    if not fits or tensor.stride() != stride or len(others) > 1:
        return False
    # This is a copy, since autograd may hand the same tensor to a node that overwrites it.
    gradient.add_a_copy(values, options.get("alpha"))
    return True


def _serve_norms(name: str, tensors: list[Any], args: Sequence[Any], options: Any) -> list[Any]:
    """Returns the 2-norm of each whole offloaded gradient, or its square, and None for the rest."""
    given = {**dict(zip(("ord", "dim", "keepdim"), args, strict=False)), **options}
    results: list[Any] = [None] * len(tensors)
    if given.get("ord", 2) != 2 or given.get("dim") or given.get("keepdim"):
        return results
    found: dict[tuple[torch.device, torch.dtype], dict[int, float]] = {}
    for i, tensor in enumerate(tensors):
        if (gradient := _on_host(tensor)) is not None:
            total = gradient.sum_of_squares()
            kind = gradient.device, given.get("dtype") or gradient.dtype
            found.setdefault(kind, {})[i] = total if name.endswith("powsum") else math.sqrt(total)
    for (device, dtype), norms in found.items():
        values = torch.tensor(list(norms.values()), dtype=torch.float64, device="cpu")
        for i, norm in zip(norms, values.to(dtype).to(device).unbind(), strict=True):
            results[i] = norm
    return results


def _unscale(func: Any, grads: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Serves GradScaler's check. Its other gradients go to torch."""
    factor = _numbers.read(inverse_scale)
    assert factor is not None
    others = [grad for grad in grads if _on_host(grad) is None]
    gradients = list(filter(None, map(_on_host, grads)))
    if not all(gradient.is_finite() for gradient in gradients):
        found_inf.fill_(1)
    for gradient in gradients:
        gradient.multiply(factor)
    for grad in others:
        _run_on_copies(func, dispatch.operator(func), ([grad], found_inf, inverse_scale), {})


def _run(func: Any, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.is_elementwise_foreach:
        return _run_foreach(func, op, args, kwargs)
    first = args[0] if args else None
    if op.name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(func, *args)
    if op.name in ("linalg_vector_norm", "linalg__powsum") and "out" not in kwargs:
        if (norm := _serve_norms(op.name, [first], args[1:], kwargs)[0]) is not None:
            return norm
    elif op.written and _serve_in_place(op.name, first, args[1:], kwargs):
        return first
    if type(first) is OffloadedGradient:
        if op.changes_metadata:
            ordinary = first.as_ordinary()
            func(ordinary, *args[1:], **kwargs)
            first.data = ordinary
            return first
        if op.returns_views:
            return _views(func, first, args[1:], kwargs)
        if op.name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            return func(first.read(kwargs["device"]), **kwargs)
    return _run_on_copies(func, op, args, kwargs)


def _run_foreach(func: Any, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes the lists element by element, so that only one gradient at a time is on the device."""
    tensors, *rest = args
    results: list[Any] = [None] * len(tensors)
    if op.name in ("norm", "powsum"):
        results = _serve_norms(
            op.name, tensors, rest[:1], {"dtype": (*rest, None, None)[1], **kwargs}
        )
    for i, tensor in enumerate(tensors):
        if results[i] is not None:
            continue
        if op.written and _serve_in_place(
            op.name, tensor, [a[i] if isinstance(a, list) else a for a in rest], kwargs
        ):
            continue
        one, options = dispatch.map_only(
            list,
            lambda items, i=i: [items[i]],
            (args, kwargs),
            is_leaf=lambda x: isinstance(x, list),
        )
        results[i] = (_run_on_copies(func, op, one, options) or [None])[0]
    return None if op.written else results


def _views(func: Any, base: OffloadedGradient, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view needs no values yet. A write through it changes the gradient, as in torch."""
    if base.ordinary is None:
        shapes = func(base.shape_only(), *args, **kwargs)
        if all(v.dtype == base.dtype and not v.is_neg() for v in dispatch.leaves(shapes)):
            return dispatch.map_only(Tensor, base.view_like, shapes)
    return func(base.as_ordinary(), *args, **kwargs)


def _run_on_copies(func: Any, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[int, Tensor] = {}
    originals: dict[int, OffloadedGradient] = {}

    def copy_of(tensor: OffloadedGradient) -> Tensor:
        if id(tensor) not in copies:
            log_the_first_slow_use(str(func))
            copies[id(tensor)] = tensor.read()
            originals[id(copies[id(tensor)])] = tensor
        return copies[id(tensor)]

    ordinary_args, ordinary_kwargs = dispatch.map_only(OffloadedGradient, copy_of, (args, kwargs))
    result = func(*ordinary_args, **ordinary_kwargs)
    if not op.written:
        return result
    if op.is_collective:
        dispatch.wait_for_collective(result)
    named = {**dict(zip(op.argument_names, args, strict=False)), **kwargs}
    for tensor in dispatch.leaves([named.get(name) for name in op.written]):
        if isinstance(tensor, OffloadedGradient):
            tensor.write_back(copies[id(tensor)])
    return dispatch.map_only(Tensor, lambda value: originals.get(id(value), value), result)
