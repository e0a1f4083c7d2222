"""The host memory that receives one optimizer's gradients."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core
from hostadam._config import Config
from hostadam._gradients import strays
from hostadam._host import memory
from hostadam._state.schema import Array
from hostadam._state.store import Store
from hostadam._torch import layouts
from hostadam._torch.dispatch import Geometry


class Noise(NamedTuple):
    """The seed and the number of the step that the rounding of a sum depends on."""

    seed: int = 0
    step: int = 1


class Parameter:
    """An optimizer's hold on a parameter, through which others can refer to that weakly.

    A weak reference to the tensor itself would keep `Module.to` from swapping it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def weakly(self) -> Callable[[], Tensor | None]:
        held = weakref.ref(self)
        return lambda: getattr(held(), "tensor", None)


class Slot:
    """The host memory that takes one parameter's gradients, step after step.

    It holds the parameter weakly. `.grad` leads here, through native code in which Python's garbage
    collector could not follow a cycle.
    """

    def __init__(self, param: Callable[[], Tensor | None], offload_again: strays.Return) -> None:
        self.param, self.offload_again = param, offload_again
        self._tensor: Tensor | None = None
        self._geometry: Geometry | None = None
        self._holder: Callable[[], Any] = lambda: None
        self._untouched: dict[torch.dtype, Tensor] = {}
        # This many gradients were added up in the last step.
        self.usual_count = 0
        self.noise = Noise()

    @property
    def nbytes(self) -> int:
        return 0 if self._tensor is None else self._tensor.nbytes

    def note_step(self, count: int) -> None:
        self.usual_count, self.noise = count, Noise(self.noise.seed, self.noise.step + 1)

    def seed(self, noise: Noise) -> None:
        self.noise = noise

    def noise_key(self, micro_batch: int) -> int:
        return _core.accumulation_noise_key(*self.noise, micro_batch)

    def recycled(self, geometry: Geometry) -> Tensor | None:
        """Returns the last gradient's host tensor, unless someone has kept that gradient."""
        return self._tensor if self._holder() is None and geometry == self._geometry else None

    def lend(self, tensor: Tensor, geometry: Geometry, holder: object) -> None:
        self._tensor, self._geometry, self._holder = tensor, geometry, weakref.ref(holder)

    def release(self) -> None:
        self._tensor = None

    def lacks_reserve(self, dtype: torch.dtype) -> bool:
        return dtype not in self._untouched

    def reserve(self, tensor: Tensor) -> None:
        self._untouched[tensor.dtype] = tensor

    def take_reserve(self, dtype: torch.dtype) -> Tensor | None:
        return self._untouched.pop(dtype, None)


class Offloader:
    """The queue and the memory that one optimizer's gradients share, and may outlive it with."""

    def __init__(
        self, background: _core.Background, engine: _core.Engine, store: Store, config: Config
    ) -> None:
        self.background, self.engine, self._store = background, engine, store
        self._bytes_in_flight = 0
        # None stands for each gradient's own dtype.
        self.sum_dtype: torch.dtype | None = getattr(torch, config.accumulation_dtype, None)
        self.rounds_sums = self.sum_dtype == torch.bfloat16
        self.steps_since_an_arrival = math.inf
        self._slots: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._has_stepped = self._was_asked_for_a_norm = False
        self.limit_bytes_in_flight(config.bytes_in_flight)

    def limit_bytes_in_flight(self, nbytes: int) -> None:
        if nbytes != self._bytes_in_flight:
            self.background.await_all()
            self.background.limit_bytes_in_flight(nbytes)
            self._bytes_in_flight = nbytes

    def slot_for(self, param: Callable[[], Tensor | None], offload_again: strays.Return) -> Slot:
        self._slots.add(slot := Slot(param, offload_again))
        return slot

    @property
    def takes_sums(self) -> bool:
        """Sums of squares are taken until a step has shown that nobody needs them."""
        return self._was_asked_for_a_norm or not self._has_stepped

    def note_arrival(self) -> None:
        self.steps_since_an_arrival = 0

    def make_room_to_copy(self, grad: Tensor) -> None:
        """The device holds a gradient twice while it is copied. For one that is larger than the
        budget, the others leave first, so that they do not add to that peak."""
        if grad.nbytes > self._bytes_in_flight:
            self.background.await_all()

    def note_norm(self) -> None:
        self._was_asked_for_a_norm = True

    def note_step(self) -> None:
        self._has_stepped = True
        self.steps_since_an_arrival += 1

    def host_tensor(self, slot: Slot, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns unused memory with the layout of `like`, or raises MemoryError.

        The address space for all parameters is reserved together, so that they share mappings.
        """
        if slot.lacks_reserve(dtype):
            lacking = {i: i.param() for i in list(self._slots) if i.lacks_reserve(dtype)}
            trained = ((i, p) for i, p in lacking.items() if p is not None and p.requires_grad)
            arrays = {i: Array("grad", p, dtype) for i, p in trained}
            reserved = self._store.allocate(list(arrays.values()), zeroed=False, checked=False)
            for other, tensor in zip(arrays, reserved, strict=True):
                other.reserve(tensor)
        found = slot.take_reserve(dtype)
        if (
            found is None
            or found.shape != like.shape
            or not layouts.has_strides(found, like.stride())
        ):
            return self._store.allocate([Array("grad", like, dtype)], zeroed=False)[0]
        memory.check(found.nbytes, [], alone=True)
        return found
