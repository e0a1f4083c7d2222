"""The gradients of one optimizer's parameters.

A gradient passes through these states:

1. Backward leaves it in `.grad`, on its device. If its place is there, that is all.
2. Otherwise `ParameterHooks` queues its copy, and puts an `OffloadedGradient` in `.grad`. That
   tensor has no memory, and stands for a `HostGradient`, whose buffer comes from the `Offloader`.
3. Autograd adds each later micro-batch to that tensor, which queues another copy. A clip factor is
   only noted. Any other operator works on a temporary copy on the device.
4. If the program asks for its address, it goes back to its device for good.
5. Once nothing refers to it, its buffer takes the parameter's next gradient.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from hostadam._gradients.arrivals import Arrivals
from hostadam._gradients.hooks import ParameterHooks
from hostadam._gradients.offloaded_gradient import OffloadedGradient, host_gradient
from hostadam._gradients.offloader import Noise, Offloader, Slot
from hostadam._torch import shards


def _bring_back(param: Tensor) -> None:
    if type(part := shards.local(param.grad)) is OffloadedGradient:
        param.grad = shards.sharded_like(param, part.as_ordinary())


def _can_be_hooked(param: Tensor) -> bool:
    return param.is_leaf and param.requires_grad and not nn.parameter.is_lazy(param)


def _remove(hooks: dict[int, ParameterHooks]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


class Gradients:
    """The hooks on one optimizer's parameters. Without an offloader they only note the arrivals."""

    def __init__(self, offloader: Offloader | None = None) -> None:
        self._offloader = offloader
        self.arrivals = Arrivals()
        self._hooks: dict[int, ParameterHooks] = {}
        self._params: Mapping[int, Tensor] = {}
        # Another optimizer closes it by hooking the same parameters.
        self.is_closed = False
        weakref.finalize(self, _remove, self._hooks).atexit = False

    @property
    def host_bytes(self) -> int:
        return sum(hooks.slot.nbytes for hooks in self._hooks.values() if hooks.slot)

    def follow(self, params: Mapping[int, Tensor], leaves: Callable[[Tensor], bool]) -> None:
        """Hooks these parameters, by their ids, and brings back the gradients that are to stay."""
        for key in self._hooks.keys() - params.keys():
            self._hooks.pop(key).remove()
        self._params = params
        for key, param in params.items():
            if key not in self._hooks and _can_be_hooked(param):
                close = weakref.WeakMethod(self.close)
                self._hooks[key] = ParameterHooks(param, self._offloader, self.arrivals, close)
            if (hooks := self._hooks.get(key)) is not None:
                hooks.set_leaves(leaves(param))
                if not leaves(param):
                    _bring_back(param)

    def seed_the_sums(self, noises: Iterable[tuple[Tensor, Noise]]) -> None:
        """Says what each parameter's next sum draws its noise from, if sums are rounded."""
        if self._offloader is not None and self._offloader.rounds_sums:
            for param, noise in noises:
                if (slot := self._slot_of(param)) is not None:
                    slot.seed(noise)

    def _slot_of(self, param: Tensor) -> Slot | None:
        hooks = self._hooks.get(id(param))
        return None if hooks is None else hooks.slot

    def readable(self, grad: Tensor) -> Any:
        """Returns what the kernel is to read for a gradient that is a tensor subclass."""
        if type(grad) is not OffloadedGradient:
            return grad.clone()
        gradient = grad.on_host
        if gradient is None or not (grad.is_original and gradient.belongs_to(self._offloader)):
            return grad.read()
        return gradient.for_the_update()

    def note_norm(self) -> None:
        if self._offloader is not None:
            self._offloader.note_norm()

    def note_step(self, params: list[Tensor]) -> None:
        """Notes that a step has taken these gradients, and what the next one can expect."""
        if self._offloader is not None:
            self._offloader.note_step()
            for param in params:
                if (slot := self._slot_of(param)) is not None:
                    gradient = host_gradient(shards.local(param.grad))
                    slot.note_step(0 if gradient is None else gradient.count)

    def drop_offloaded(self) -> None:
        """A failure in the background may have left any of them half written."""
        for param in self._params.values():
            if host_gradient(shards.local(param.grad)) is not None:
                param.grad = None

    def close(self) -> None:
        """Puts each gradient back on its device."""
        for param in self._params.values():
            _bring_back(param)
        _remove(self._hooks)
        self.is_closed = True
