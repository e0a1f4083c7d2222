"""The gradients of one optimizer's parameters.

A gradient passes through these states:

1. Backward leaves it in `.grad`, on its device. If its place is there, or if anyone else holds
   it, that is all.
2. Otherwise `ParameterHooks` queues its copy, and puts an `OffloadedGradient` in `.grad`. That
   tensor has no memory, and stands for a `HostGradient`, whose buffer comes from the `Offloader`.
3. Autograd adds each later micro-batch to that tensor, which queues another copy. A clip factor is
   only noted. Any other operator works on a temporary copy on the device.
4. If the program asks for its address, it goes back to its device for good. A collective that runs
   in the background has it there until that lets go of it.
5. Once nothing refers to it, its buffer takes the parameter's next gradient.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from hostadam._gradients import replicas, strays
from hostadam._gradients.arrivals import Arrivals
from hostadam._gradients.hooks import ParameterHooks, Rule
from hostadam._gradients.offloaded_gradient import OffloadedGradient, host_gradient
from hostadam._gradients.offloader import Noise, Offloader, Parameter, Slot
from hostadam._torch import layouts, shards, watching

# A long batch that sends gradients to the host may soon be followed by another.
_STEPS_TO_KEEP_UNUSED_MEMORY = 8


def bring_back(param: Tensor) -> None:
    """torch would refuse the gradient of a weight that has been swapped to another device."""
    part = shards.local(param.grad)
    if type(part) is OffloadedGradient and part.device == shards.local(param).device:
        param.grad = shards.sharded_like(param, part.as_ordinary())


def _can_be_hooked(param: Tensor) -> bool:
    """A frozen parameter may be trained from the next backward on."""
    if not param.is_leaf or nn.parameter.is_lazy(param):
        return False
    is_plain = type(param) in shards.PLAIN_TYPES or shards.is_dtensor(param)
    can_be_trained = is_plain and param.dtype in layouts.KERNEL_DTYPES and not param.is_inference()
    return param.requires_grad or can_be_trained


def _remove(hooks: dict[int, ParameterHooks]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


class Gradients:
    """The hooks on one optimizer's parameters. Without an offloader they only note the arrivals."""

    def __init__(self, offloader: Offloader | None = None) -> None:
        self._offloader = offloader
        self.arrivals = Arrivals()
        self._hooks: dict[int, ParameterHooks] = {}
        self._params: dict[int, Parameter] = {}
        # Another optimizer's queue could overwrite its gradients while an update here reads them.
        self.took_foreign_gradients = self._has_met_foreign_gradients = False
        # The last step found this much of its gradients on the host.
        self.offloaded_bytes = 0
        weakref.finalize(self, _remove, self._hooks).atexit = False

    @property
    def host_bytes(self) -> int:
        return sum(hooks.slot.nbytes for hooks in self._hooks.values() if hooks.slot)

    def spare_gpu_bytes(self) -> float:
        """Returns the least that a GPU has free beside the micro-batches that have been measured,
        and beside all the gradients that are to stay there if they can."""
        staying = Counter[Any]()
        for hooks in self._hooks.values():
            if hooks.keeper is not None:
                may_stay = hooks.rule.only_if_short or not hooks.rule.leaves
                staying[hooks.keeper] += hooks.nbytes if may_stay else 0
        return min((one.spare_bytes - nbytes for one, nbytes in staying.items()), default=0)

    def follow(self, params: Mapping[int, Tensor], rule: Callable[[Tensor], Rule]) -> None:
        """Hooks these parameters, by their ids, and brings back the gradients that DDP reduces."""
        for key in self._hooks.keys() - params.keys():
            self._hooks.pop(key).remove()
            del self._params[key]
        strays.follow_this_thread()
        # FSDP2 walks the live dictionary of hooks, and one of them may have called step().
        may_reorder = not watching.is_within_backward()
        for key, param in params.items():
            if key not in self._hooks and _can_be_hooked(param):
                self._params[key] = Parameter(param)
                self._hooks[key] = ParameterHooks(self._params[key], self._offloader, self.arrivals)
            if (hooks := self._hooks.get(key)) is not None:
                hooks.set_rule(rule(param))
                if replicas.is_replicated(param):
                    bring_back(param)
                elif may_reorder:
                    hooks.surround_other_hooks(param)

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
        if gradient is None or not grad.is_original:
            return grad.read()
        if not gradient.belongs_to(self._offloader):
            gradient.await_arrival()
            self._has_met_foreign_gradients = True
        return gradient.for_the_update()

    def limit_bytes_in_flight(self, nbytes: int) -> None:
        if self._offloader is not None:
            self._offloader.limit_bytes_in_flight(nbytes)

    def note_norm(self) -> None:
        if self._offloader is not None:
            self._offloader.note_norm()

    def note_step(self, params: list[Tensor]) -> None:
        """Notes that a step has taken these gradients, and what the next one can expect."""
        self.took_foreign_gradients = self._has_met_foreign_gradients
        self._has_met_foreign_gradients, self.offloaded_bytes = False, 0
        self.arrivals.note_step(len(params))
        if self._offloader is not None:
            self._offloader.note_step()
            for param in params:
                if (slot := self._slot_of(param)) is not None:
                    gradient = host_gradient(shards.local(param.grad))
                    slot.note_step(0 if gradient is None else gradient.count)
                    self.offloaded_bytes += 0 if gradient is None else gradient.nbytes
                    if self._offloader.steps_since_an_arrival > _STEPS_TO_KEEP_UNUSED_MEMORY:
                        slot.release()

    def drop_offloaded(self) -> None:
        """A failure in the background may have left any of them half written."""
        for param in (held.tensor for held in self._params.values()):
            if host_gradient(shards.local(param.grad)) is not None:
                param.grad = None

    def close(self, brings_back: bool) -> None:
        _remove(self._hooks)
        for held in self._params.values() if brings_back else ():
            bring_back(held.tensor)
