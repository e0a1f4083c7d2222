"""The value of one gradient after it has moved to the host."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hostadam import _core
from hostadam._core import Contents
from hostadam._overlap.offloader import Inbox, Offloader
from hostadam._torch import layouts
from hostadam._torch.dispatch import Geometry

# It is given the gradient, the values that are to be added to it and the key of the noise that
# rounds the sum. It returns true if it has queued that addition as a part of an early update.
StartEarly = Callable[["HostGradient", Tensor, int | None], bool | None]

USED_UP = (
    "hostadam: with overlap(micro_batches=...) the update begins during the last backward, and "
    "uses the gradient up. Call step() and zero_grad() after it, or leave micro_batches out"
)

_USED_UP = Contents.NEW_WEIGHT, Contents.USED_UP


class HostGradient:
    """One gradient, from its first micro-batch until nothing refers to it.

    It is in one of two places. Usually `buffer` has it, and says what it holds. Once someone has
    needed its address, `on_device` has it for good. Only this class writes to either.
    """

    def __init__(
        self,
        offloader: Offloader,
        inbox: Inbox,
        like: Tensor,
        geometry: Geometry,
        start_early: StartEarly,
    ) -> None:
        self._offloader, self.inbox, self._start_early = offloader, inbox, start_early
        self.geometry = geometry
        self.dtype, self.device = like.dtype, like.device
        self.on_device: Tensor | None = None
        # This many micro-batches have been added since it was last zero.
        self.count = 0
        # A single gradient is kept as it came, unless sums are narrower than that.
        is_narrow = offloader.sum_dtype != torch.float32
        dtypes = (offloader.sum_dtype,) if is_narrow else (self.dtype, torch.float32)
        tensor = inbox.recycled(geometry)
        if tensor is None or tensor.dtype not in dtypes:
            tensor = offloader.host_tensor(inbox, like, dtypes[0])
        self._use(tensor)

    def _use(self, tensor: Tensor) -> None:
        self.inbox.lend(tensor, self.geometry, self)
        self.buffer = _core.GradientBuffer(tensor)

    def belongs_to(self, offloader: Offloader) -> bool:
        return self._offloader is offloader

    def _check_not_used_up(self) -> None:
        if self.buffer.contents in _USED_UP:
            raise RuntimeError(USED_UP)

    def add(self, values: Tensor) -> None:
        """Queues an addition. `values` has this gradient's layout, and must not change any more."""
        if self.buffer.contents is not Contents.ZEROS:
            self._prepare_for_a_sum()
        offloader = self._offloader
        # The sum of squares of an earlier micro-batch would not be used.
        takes_sum = self.count + 1 >= self.inbox.usual_count and offloader.takes_sums
        key = offloader.noise_key(self.inbox, self.count)
        if not (
            self._start_early(self, values, key)
            or offloader.background.offload(values, self.buffer, takes_sum, key)
        ):
            raise RuntimeError("hostadam: a gradient cannot be read through DLPack")
        self.count += 1

    def add_a_copy(self, values: Tensor, factor: float | None) -> None:
        """Queues the addition of `values`, which may have any strides and may change afterwards."""
        self._offloader.make_room_to_copy(values)
        size, stride, _ = self.geometry
        copy = values.new_empty_strided(size, stride).copy_(values)
        self.add(copy if factor is None else copy.mul_(factor))

    def _prepare_for_a_sum(self) -> None:
        self._check_not_used_up()
        if self.buffer.scale != 1.0:
            self.writable()
        if (narrow := self.buffer.tensor).dtype != self._offloader.sum_dtype:
            wide = self._offloader.host_tensor(self.inbox, narrow, self._offloader.sum_dtype)
            self._offloader.background.await_gradient(self.buffer)
            self._use(wide.copy_(narrow))
            self.buffer.mark_written()

    def clear(self) -> None:
        if self.buffer.contents is Contents.NEW_WEIGHT:
            raise RuntimeError(USED_UP)
        self.buffer.clear()
        self.count = 0

    def multiply(self, factor: float) -> None:
        """Records a factor, which the update applies."""
        self._offloader.note_factor(factor)
        if factor != 1.0:
            self._check_not_used_up()
            if self.buffer.contents is Contents.ZEROS and not math.isfinite(factor):
                self.writable()
            self.buffer.multiply(factor)

    def sum_of_squares(self) -> float:
        """Usually it was taken as the gradient arrived."""
        offloader, buffer = self._offloader, self.buffer
        offloader.note_norm()
        if buffer.contents is Contents.ZEROS:
            return 0.0
        offloader.background.await_gradient(buffer)
        if (total := buffer.sum_of_squares) is None:
            self._check_not_used_up()
            (total,) = offloader.engine.sums_of_squares([buffer.tensor])
        assert total is not None
        return total * buffer.scale * buffer.scale

    def is_finite(self) -> bool:
        return math.isfinite(self.sum_of_squares())

    def for_the_update(self) -> _core.GradientBuffer:
        buffer = self.buffer
        if (contents := buffer.contents) is Contents.USED_UP:
            raise RuntimeError(USED_UP)
        # The engine takes neither an unwritten buffer nor a factor that is not finite.
        if contents is Contents.ZEROS or not math.isfinite(buffer.scale):
            self.writable()
        return buffer

    def writable(self) -> Tensor:
        """Returns the host tensor once it holds the whole value, and nothing reads it."""
        self._check_not_used_up()
        self._offloader.background.await_all()
        tensor = self.buffer.tensor
        if self.buffer.contents is Contents.ZEROS:
            tensor.zero_()
        elif self.buffer.scale != 1.0:
            tensor.mul_(self.buffer.scale)
        self.buffer.mark_written()
        return tensor

    def read(self, part: Geometry, device: torch.device | None = None) -> Tensor:
        """Returns a copy of a view of the gradient, by default on the gradient's device."""
        self._offloader.note_read()
        self._check_not_used_up()
        self._offloader.background.await_gradient(self.buffer)
        view = self.buffer.tensor.as_strided(*part)
        if self.buffer.contents is Contents.ZEROS:
            return torch.zeros_like(view, dtype=self.dtype, device=device or self.device)
        # The cast comes first, so that the device never holds more than the gradient's own bytes.
        values = view if self.buffer.scale == 1.0 else view * self.buffer.scale
        return values.to(self.dtype).to(device or self.device, copy=True)

    def write(self, part: Geometry, values: Tensor) -> None:
        self.writable().as_strided(*part).copy_(values)

    def bring_back(self) -> Tensor:
        """Moves the gradient to its device for good."""
        if self.on_device is None:
            self.on_device = layouts.restrided(self.read(self.geometry), self.geometry.stride)
        return self.on_device
