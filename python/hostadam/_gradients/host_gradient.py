"""The value of one gradient after it has moved to the host."""

import math

import torch
from torch import Tensor

from hostadam import _core
from hostadam._gradients.offloader import Offloader, Slot
from hostadam._torch import holders, layouts, stalls
from hostadam._torch.dispatch import Geometry


class HostGradient:
    """One gradient, from its first micro-batch until nothing refers to it.

    It is in one of two places. Usually `buffer` has it. Once someone has needed its address,
    `on_device` has it. Only this class writes to either.
    """

    def __init__(
        self, offloader: Offloader, slot: Slot, like: Tensor, geometry: Geometry, is_exact: bool
    ) -> None:
        # An exact gradient has the very bits that it would have had on its device. Replicas need
        # that if it may have stayed there on another rank.
        self.is_exact = is_exact
        asked = None if is_exact else offloader.sum_dtype
        self._sum_dtype = asked or like.dtype
        self._rounds_at_random = asked == torch.bfloat16
        self._offloader, self.slot = offloader, slot
        self.geometry = geometry
        self.dtype, self.device = like.dtype, like.device
        self.on_device: Tensor | None = None
        self._stays_on_the_device = False
        # This many micro-batches have been added since it was last zero.
        self.count = 0
        # A single gradient is kept as it came, unless sums are narrower than that.
        dtypes = (self._sum_dtype,) if self._rounds_at_random else (self.dtype, self._sum_dtype)
        tensor = slot.recycled(geometry)
        if tensor is None or tensor.dtype not in dtypes:
            tensor = offloader.host_tensor(slot, like, dtypes[0])
        self._use(tensor)

    def _use(self, tensor: Tensor) -> None:
        self.slot.lend(tensor, self.geometry, self)
        self.buffer = _core.GradientBuffer(tensor)

    @property
    def nbytes(self) -> int:
        """What it would take on its device."""
        return math.prod(self.geometry.size) * self.dtype.itemsize

    def belongs_to(self, offloader: Offloader | None) -> bool:
        return self._offloader is offloader

    @stalls.timed(stalls.GRADIENTS)
    def add(self, values: Tensor) -> None:
        """Queues an addition. `values` has this gradient's layout, and must not change any more."""
        if not self.buffer.is_zero:
            self._prepare_for_a_sum()
        offloader = self._offloader
        # The sum of squares of an earlier micro-batch would not be used.
        takes_sum = self.count + 1 >= self.slot.usual_count and offloader.takes_sums
        key = self.slot.noise_key(self.count) if self._rounds_at_random else None
        if not offloader.background.offload(values, self.buffer, takes_sum, key):
            raise RuntimeError("hostadam: a gradient cannot be read through DLPack")
        self.count += 1
        offloader.note_arrival()

    @stalls.timed(stalls.GRADIENTS)
    def add_a_copy(self, values: Tensor, factor: float | None) -> None:
        """Queues the addition of `values`, which may have any strides and may change afterwards."""
        self._offloader.make_room_to_copy(values)
        size, stride, _ = self.geometry
        copy = values.new_empty_strided(size, stride).copy_(values)
        self.add(copy if factor is None else copy.mul_(factor))

    def _prepare_for_a_sum(self) -> None:
        if self.buffer.scale != 1.0:
            self.writable()
        if (narrow := self.buffer.tensor).dtype != self._sum_dtype:
            wide = self._offloader.host_tensor(self.slot, narrow, self._sum_dtype)
            self.await_arrival()
            self._use(wide.copy_(narrow))
            self.buffer.mark_written()

    @stalls.timed(stalls.GRADIENTS)
    def await_arrival(self) -> None:
        self._offloader.background.await_gradient(self.buffer)

    def clear(self) -> None:
        self.buffer.clear()
        self.count = 0

    def multiply(self, factor: float) -> None:
        """Records a factor, which the update applies."""
        if factor != 1.0:
            if self.buffer.is_zero and not math.isfinite(factor):
                self.writable()
            self.buffer.multiply(factor)

    def sum_of_squares(self) -> float:
        """Usually it was taken as the gradient arrived."""
        offloader, buffer = self._offloader, self.buffer
        offloader.note_norm()
        if buffer.is_zero:
            return 0.0
        self.await_arrival()
        if (total := buffer.sum_of_squares) is None:
            (total,) = offloader.engine.sums_of_squares([buffer.tensor])
        assert total is not None
        return total * buffer.scale * buffer.scale

    def is_finite(self) -> bool:
        return math.isfinite(self.sum_of_squares())

    def for_the_update(self) -> _core.GradientBuffer:
        buffer = self.buffer
        # The engine takes neither an unwritten buffer nor a factor that is not finite.
        if buffer.is_zero or not math.isfinite(buffer.scale):
            self.writable()
        return buffer

    def writable(self) -> Tensor:
        """Returns the host tensor once it holds the whole value, and nothing reads it."""
        self._offloader.background.await_all()
        tensor = self.buffer.tensor
        if self.buffer.is_zero:
            tensor.zero_()
        elif self.buffer.scale != 1.0:
            tensor.mul_(self.buffer.scale)
        self.buffer.mark_written()
        return tensor

    def read(self, part: Geometry, device: torch.device | None = None) -> Tensor:
        """Returns a copy of a view of the gradient, by default on the gradient's device."""
        self.await_arrival()
        view = self.buffer.tensor.as_strided(*part)
        if self.buffer.is_zero:
            return torch.zeros_like(view, dtype=self.dtype, device=device or self.device)
        # The cast comes first, so that the device never holds more than the gradient's own bytes.
        values = view if self.buffer.scale == 1.0 else view * self.buffer.scale
        return values.to(self.dtype).to(device or self.device, copy=True)

    def write(self, part: Geometry, values: Tensor) -> None:
        self.writable().as_strided(*part).copy_(values)

    def bring_back(self, for_good: bool) -> None:
        self._stays_on_the_device |= for_good
        # Each rank's collective lets go of it at another time.
        self.is_exact = True
        if self.on_device is None:
            with torch.inference_mode(False):
                self.on_device = layouts.restrided(self.read(self.geometry), self.geometry.stride)

    def leave_again(self) -> bool:
        """Undoes a `bring_back` that was not for good. False while someone holds the gradient."""
        if self.on_device is not None and not self._stays_on_the_device:
            if holders.others_with_the_storage(self.on_device) > 0:
                return False
            values, self.on_device = self.on_device, None
            self.clear()
            self.add(values)
        return True
