"""The tensor that `.grad` holds while its values are on the host.

It behaves as the tensor that it stands for. The operations that training loops use are served on
the host. Any other runs on a temporary copy on the gradient's device.
"""

import logging
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hostadam import _core
from hostadam._gradients import strays
from hostadam._gradients.host_gradient import HostGradient
from hostadam._torch import dispatch, layouts, private
from hostadam._torch.dispatch import Geometry, Operator

_log = logging.getLogger("hostadam")
_has_logged = False


def _log_the_first_slow_use(name: str) -> None:
    global _has_logged
    if not _has_logged:
        _has_logged = True
        _log.warning(
            "hostadam: %s needs the values of a gradient that has moved to the host. The "
            "result is right, but copying the gradient back is slow. If that happens at every "
            "step, offload_gradients=False may be faster if the gradients fit",
            name,
        )


def _needs_an_address(name: str) -> Callable[..., Any]:
    def method(self: "OffloadedGradient", *args: Any, **kwargs: Any) -> Any:
        _log_the_first_slow_use(name)
        return getattr(self.as_ordinary(), name)(*args, **kwargs)

    return method


class OffloadedGradient(Tensor):
    """A tensor with no memory that refers to a gradient on the host, or to a view of one."""

    __torch_function__ = dispatch.no_torch_function

    @classmethod
    @private.disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _run(func, dispatch.operator(func), args, kwargs or {})

    def __new__(cls, gradient: HostGradient, part: Geometry) -> "OffloadedGradient":
        return dispatch.without_memory(cls, part, gradient.dtype, gradient.device)

    def __init__(self, gradient: HostGradient, part: Geometry) -> None:
        self._gradient, self._part = gradient, part
        # After an assignment to `.data`, this tensor stands for the one that was assigned.
        self._replacement: Tensor | None = None

    @property
    def ordinary(self) -> Tensor | None:
        """The tensor that has this one's values, once they have left the host."""
        ordinary, whole = self._replacement, self._gradient.on_device
        if ordinary is None and whole is not None:
            ordinary = whole.as_strided(*self._part)
        # An update may be reading it, and the guard does not see the calls that are made here.
        if ordinary is not None:
            _core.await_tensors(ordinary, None)
        return ordinary

    @property
    def is_original(self) -> bool:
        """Whether it has the gradient's own shape and strides, as `.grad` usually does."""
        return self._part is self._gradient.geometry

    @property
    def on_host(self) -> HostGradient | None:
        """Its gradient, if that is on the host and this tensor has each element of it once."""
        gradient = self._gradient
        if self._replacement is not None or gradient.on_device is not None:
            return None
        if self._part is gradient.geometry:
            return gradient
        is_whole = self.numel() == math.prod(gradient.geometry.size) and self.is_contiguous()
        return gradient if is_whole else None

    def as_ordinary(self, for_good: bool = True) -> Tensor:
        """Moves the gradient back to its device, for good or for as long as the result is held."""
        if self._replacement is None:
            self._gradient.bring_back(for_good)
            strays.note(weakref.WeakMethod(self._gradient.leave_again))
        ordinary = self.ordinary
        assert ordinary is not None
        return ordinary

    def read(self, device: torch.device | None = None) -> Tensor:
        """Returns its values in an ordinary tensor, which `write_back` takes after a change."""
        ordinary = self.ordinary
        return self._gradient.read(self._part, device) if ordinary is None else ordinary

    def note_a_slow_use(self, name: str) -> None:
        """The program may be about to put the result in `.grad`."""
        if not self._gradient.is_exact:
            _log_the_first_slow_use(name)
        strays.note(self._gradient.slot.offload_again)

    def write_back(self, values: Tensor) -> None:
        # An operator may resize what it writes.
        if values.shape != self.shape:
            self.data = values
        elif self.ordinary is None:
            self._gradient.write(self._part, values)

    def view_like(self, other: Tensor) -> "OffloadedGradient":
        part = Geometry(other.shape, other.stride(), int(other.storage_offset()))
        whole = self._gradient.geometry
        # As in torch, a view is an inference tensor only if its base is one.
        with torch.inference_mode(self.is_inference()):
            return type(self)(self._gradient, whole if part == whole else part)

    def shape_only(self) -> Tensor:
        count = math.prod(self._gradient.geometry.size)
        return torch.empty(count, dtype=self.dtype, device="meta").as_strided(*self._part)

    @property
    def data(self) -> Tensor:
        return self.view_like(self) if (ordinary := self.ordinary) is None else ordinary.data

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, OffloadedGradient):
            if value.on_host is self._gradient and value.stride() == self.stride():
                return
            value = value.as_ordinary()
        param = self._gradient.slot.param()
        self._replacement = value.detach()
        dispatch.describe_as(self, value)
        if param is not None and param.grad is self:
            param.grad = self._replacement

    data_ptr = _needs_an_address("data_ptr")
    untyped_storage = _needs_an_address("untyped_storage")
    storage = _needs_an_address("storage")
    numpy = _needs_an_address("numpy")
    is_shared = _needs_an_address("is_shared")
    __dlpack__ = _needs_an_address("__dlpack__")

    def share_memory_(self) -> "OffloadedGradient":
        # As in torch, a tensor on a GPU needs nothing.
        if self.is_cpu:
            self.as_ordinary().share_memory_()
        return self

    def tolist(self) -> Any:
        return self.read(torch.device("cpu")).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    def __format__(self, format_spec: str) -> str:
        return format(self.read(), format_spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def host_gradient(value: Any) -> HostGradient | None:
    return value.on_host if type(value) is OffloadedGradient else None


def _for_arithmetic(value: Any) -> HostGradient | None:
    """The host scales and takes norms more exactly than torch does."""
    gradient = host_gradient(value)
    return None if gradient is None or gradient.is_exact else gradient


def _number(value: Any) -> float | None:
    """Returns None for anything but a real number or a plain tensor that holds one."""
    is_one = type(value) is Tensor and value.numel() == 1 and not value.is_complex()
    return float(value) if is_one or isinstance(value, int | float) else None


def _serve_in_place(name: str, tensor: Any, others: Sequence[Any], options: Any) -> bool:
    """Returns false, having done nothing, unless the host can do this without the values."""
    if (gradient := host_gradient(tensor)) is None:
        return False
    if name == "zero_":
        gradient.clear()
        return True
    if gradient.is_exact and (name != "add_" or options.get("alpha", 1) != 1):
        return False
    if name in ("mul_", "div_") and not options.get("rounding_mode"):
        if (number := _number(others[0])) is None or (name == "div_" and number == 0):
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
        if (gradient := _for_arithmetic(tensor)) is not None:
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
    factor = _number(inverse_scale)
    assert factor is not None
    others = [grad for grad in grads if _for_arithmetic(grad) is None]
    gradients = list(filter(None, map(_for_arithmetic, grads)))
    if not all(gradient.is_finite() for gradient in gradients):
        found_inf.fill_(1)
    for gradient in gradients:
        gradient.multiply(factor)
    for grad in others:
        _run_on_copies(func, dispatch.operator(func), ([grad], found_inf, inverse_scale), {})


def _run(func: Any, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # torch takes these apart beforehand, except in inference mode.
    if op.is_composite:
        return dispatch.decomposed(func, args, kwargs)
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
    if op.changes_metadata:
        ordinary = dispatch.map_only(OffloadedGradient, OffloadedGradient.as_ordinary, args)
        func(*ordinary, **kwargs)
        if type(first) is OffloadedGradient:
            first.data = ordinary[0]
        return first
    if type(first) is OffloadedGradient:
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
    # A factor on a GPU is read once for all the gradients.
    if op.name in ("mul_", "div_") and (factor := _number(rest[0])) is not None:
        rest = [factor]
    for i, tensor in enumerate(tensors):
        others = [a[i] if isinstance(a, list) else a for a in rest]
        if results[i] is not None or _serve_in_place(op.name, tensor, others, kwargs):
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
    named = {**dict(zip(op.argument_names, args, strict=False)), **kwargs}
    # Waiting for such a collective here could keep another rank from starting its own side.
    runs_on = dispatch.runs_in_the_background(op, named)
    strays.send_back()

    def copy_of(tensor: OffloadedGradient) -> Tensor:
        if id(tensor) not in copies:
            tensor.note_a_slow_use(str(func))
            is_shared = runs_on or (bool(op.written) and layouts.overlaps_itself(tensor))
            copies[id(tensor)] = tensor.as_ordinary(for_good=False) if is_shared else tensor.read()
            originals[id(copies[id(tensor)])] = tensor
        return copies[id(tensor)]

    ordinary_args, ordinary_kwargs = dispatch.map_only(OffloadedGradient, copy_of, (args, kwargs))
    result = func(*ordinary_args, **ordinary_kwargs)
    if runs_on or not op.written:
        return result
    if op.is_collective:
        dispatch.wait_for_collective(result)
    for tensor in dispatch.leaves([named.get(name) for name in op.written]):
        if isinstance(tensor, OffloadedGradient):
            tensor.write_back(copies[id(tensor)])
    return dispatch.map_only(Tensor, lambda value: originals.get(id(value), value), result)
