"""A tensor with no memory that refers to a gradient on the host, or to a view of one."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hostadam._overlap.host_gradient import HostGradient
from hostadam._torch import dispatch
from hostadam._torch.dispatch import Geometry

_log = logging.getLogger("hostadam")
_has_logged = False


def log_the_first_slow_use(name: str) -> None:
    global _has_logged
    if not _has_logged:
        _has_logged = True
        _log.warning(
            "hostadam: %s needs the values of a gradient that overlap has moved to the host. The "
            "result is right, but copying the gradient back is slow. If that happens at every "
            "step, overlap(offload_gradients=False) may be faster",
            name,
        )


def _needs_an_address(name: str) -> Callable[..., Any]:
    def method(self: "GradientView", *args: Any, **kwargs: Any) -> Any:
        log_the_first_slow_use(name)
        return getattr(self.as_ordinary(), name)(*args, **kwargs)

    return method


class GradientView(Tensor):
    """Has the methods that torch does not send through its dispatcher."""

    __torch_function__ = dispatch.no_torch_function

    def __new__(cls, gradient: HostGradient, part: Geometry) -> "GradientView":
        return dispatch.without_memory(cls, part, gradient.dtype, gradient.device)

    def __init__(self, gradient: HostGradient, part: Geometry) -> None:
        self._gradient, self._part = gradient, part
        # After an assignment to `.data`, this tensor stands for the one that was assigned.
        self._replacement: Tensor | None = None

    @property
    def ordinary(self) -> Tensor | None:
        """The tensor that has this one's values, once they have left the host."""
        if self._replacement is None and (whole := self._gradient.on_device) is not None:
            return whole.as_strided(*self._part)
        return self._replacement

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

    def as_ordinary(self) -> Tensor:
        """Moves the gradient back to its device for good."""
        if self.ordinary is None:
            self._gradient.bring_back()
        ordinary = self.ordinary
        assert ordinary is not None
        return ordinary

    def read(self, device: torch.device | None = None) -> Tensor:
        """Returns its values in an ordinary tensor, which `write_back` takes after a change."""
        ordinary = self.ordinary
        return self._gradient.read(self._part, device) if ordinary is None else ordinary

    def write_back(self, values: Tensor) -> None:
        if self.ordinary is None:
            self._gradient.write(self._part, values)

    def view_like(self, other: Tensor) -> "GradientView":
        part = Geometry(other.shape, other.stride(), int(other.storage_offset()))
        whole = self._gradient.geometry
        return type(self)(self._gradient, whole if part == whole else part)

    def shape_only(self) -> Tensor:
        count = math.prod(self._gradient.geometry.size)
        return torch.empty(count, dtype=self.dtype, device="meta").as_strided(*self._part)

    @property
    def data(self) -> Tensor:
        return self.view_like(self) if (ordinary := self.ordinary) is None else ordinary.data

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, GradientView):
            if value.on_host is self._gradient and value.stride() == self.stride():
                return
            value = value.as_ordinary()
        param = self._gradient.inbox.param()
        self._replacement = value.detach()
        if param is not None and param.grad is self:
            param.grad = self._replacement

    data_ptr = _needs_an_address("data_ptr")
    untyped_storage = _needs_an_address("untyped_storage")
    storage = _needs_an_address("storage")
    numpy = _needs_an_address("numpy")
    is_shared = _needs_an_address("is_shared")
    __dlpack__ = _needs_an_address("__dlpack__")

    def share_memory_(self) -> "GradientView":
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
