"""Decides which gradients stay on a GPU under `offload_gradients="auto"`.

torch's allocator cannot be asked to try again, so the room has to be there beforehand. Before each
outermost call of a module, gradients leave until that call's need is free. During backward, a new
gradient stays if the rest of that backward still fits. docs/gradients.md has the rules.
"""

import math
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from hostadam import _core
from hostadam._gradients import cuda_graphs
from hostadam._gradients.demand import Demand, Measurement, Need, Size
from hostadam._placement.gpu_budget import IN_FLIGHT, MARGIN
from hostadam._torch import gpu_memory, stalls, watching
from hostadam._torch.gpu_memory import Reading

# A call that has never been seen gets this share of the card.
_FOR_THE_UNKNOWN = 1 / 4
# The allocator is asked again once the gradients have grown by this share.
_BETWEEN_READINGS = 1 / 256
# Gradients that take less than this share of the card are left alone, and cost nothing.
_NOT_WORTH_WATCHING = 1 / 128
# A module may be called several times before one backward, and the later calls need less.
_MOST_CALLS_TOLD_APART = 4


class Call(NamedTuple):
    """An outermost call of a module. Its turn within a micro-batch is None without gradients."""

    module: Hashable
    turn: int | None


# This stands for the first step of a program whose calls cannot be seen.
_WHOLE_STEP = Call("step", 0)


class Gradient(Protocol):
    """One parameter's gradient, as the keeper sees it."""

    @property
    def nbytes(self) -> int: ...

    def is_on_the_gpu(self) -> bool: ...

    def offload_again(self) -> bool: ...


class Account(NamedTuple):
    """A GPU and a thread that trains on it. No thread may touch the `.grad` of another's model."""

    gpu: int
    thread: int


class Keeper:
    """The keeper of one account, which all the optimizers of that thread share."""

    def __init__(self, gpu: int) -> None:
        self._gpu, self._demand = gpu, Demand()
        self.gradients: weakref.WeakKeyDictionary[Gradient, None] = weakref.WeakKeyDictionary()
        self._kept: set[int] = set()
        self._kept_bytes = self._largest = self._capacity = 0
        self._measuring: dict[Call, Measurement] = {}
        self._calls = Counter[Hashable]()
        self._backward: int | None = None
        self._has_overflowed = False
        # This many bytes of gradients are sure to leave room for the present micro-batch.
        self._most_kept = math.inf
        self._for_backward = self._free = self._unread = 0.0
        # This is the least that any measured call has left free, were there no gradients.
        self.spare_bytes = math.inf
        self._measure(_WHOLE_STEP, Size(), self._take_stock())

    def _all(self) -> list[Gradient]:
        """The garbage collector may drop an optimizer at any time, so this is a snapshot."""
        return [found for reference in self.gradients.keyrefs() if (found := reference())]

    def _take_stock(self, leaving_out: Gradient | None = None) -> Reading:
        with watching.no_torch_functions():
            sizes = {g: g.nbytes for g in self._all()}
            kept = [g for g in sizes if g is not leaving_out and g.is_on_the_gpu()]
        self._kept, self._kept_bytes = set(map(id, kept)), sum(map(sizes.__getitem__, kept))
        self._largest = max(sizes.values(), default=0)
        self._capacity = gpu_memory.capacity(self._gpu, now := gpu_memory.read(self._gpu))
        return self._sample(now)

    def _sample(self, now: Reading) -> Reading:
        is_in_backward = watching.is_within_backward()
        for measurement in self._measuring.values():
            measurement.sample(now, self._kept_bytes, is_in_backward)
        # A gradient is made beside the one that it is added to, and copied if that is on the host.
        margin = MARGIN * self._capacity + now.segment_bytes + self._largest
        margin += self._has_overflowed * (IN_FLIGHT * self._capacity + self._largest)
        self._free, self._unread = self._capacity - margin - now.allocated - now.fragments, 0
        self._now = now
        return now

    def _measure(self, call: Call, size: Size, now: Reading) -> None:
        """Memory that is about to be freed, or that an earlier peak has left, would mislead."""
        _core.await_everything()
        if now.reserved - now.allocated - now.fragments > MARGIN * self._capacity:
            torch.cuda.empty_cache()
        self._measuring[call] = Measurement(size, self._take_stock(), self._kept_bytes)

    def _finish(self, calls: list[Call]) -> None:
        for call in calls:
            self._demand.record(call, measured := self._measuring.pop(call))
            room = self._free + self._now.allocated - measured.base
            self.spare_bytes = min(self.spare_bytes, room - measured.need.total)

    def end_the_micro_batch(self) -> None:
        if self._measuring:
            self._take_stock()
            self._finish(list(self._measuring))
        self._calls.clear()
        self._backward, self._most_kept, self._for_backward = None, math.inf, 0

    def bytes_without_room(self) -> int:
        self._take_stock()
        nbytes = sum(gradient.nbytes for gradient in self._all())
        return int(min(max(nbytes - self._kept_bytes - self._free, 0), nbytes))

    @stalls.timed(stalls.GRADIENTS)
    def make_room(self, nbytes: float) -> None:
        self._take_stock()
        if self._free >= nbytes or not (self._kept or _core.is_any_updating()):
            return
        # An update that is still running holds the gradients of the last step.
        _core.await_everything()
        self._take_stock()
        candidates = [g for g in self._all() if id(g) in self._kept]
        while self._free < nbytes and candidates:
            self._has_overflowed, missing = True, nbytes - self._free
            while missing > 0 and candidates:
                (gradient := candidates.pop(0)).offload_again()
                missing -= gradient.nbytes
            _core.await_everything()
            self._take_stock()

    def before_a_call(self, module: Hashable, size: Size) -> None:
        if self._backward is not None:
            self.end_the_micro_batch()
        self._take_stock()
        # A call without gradients has ended by the time of the next one.
        self._finish([call for call in self._measuring if call.turn is None])
        turn = None
        if torch.is_grad_enabled():
            self._measuring.pop(_WHOLE_STEP, None)
            turn = min(self._calls[module], _MOST_CALLS_TOLD_APART)
            self._calls[module] += 1
        need = self._demand.estimate(call := Call(module, turn), size)
        guess = need or self._demand.estimate(Call(module, 0), size)
        total = _FOR_THE_UNKNOWN * self._capacity if guess is None else guess.total
        if self._free < total:
            self.make_room(total)
        if turn is not None:
            most = -math.inf if need is None else self._kept_bytes + self._free - total
            self._most_kept = min(self._most_kept, most)
        if (need is None or need.is_worth_measuring) and call not in self._measuring:
            self._measure(call, size, self._now)
        elif need is not None:
            self._for_backward = max(self._for_backward, need.in_backward)

    def _need_of_the_backward(self) -> float:
        needs = [measurement.need for measurement in self._measuring.values()]
        if not self._calls:
            # Nothing will make room before the next forward, so that room has to stay free.
            needs.append(self._demand.estimate(_WHOLE_STEP, Size()) or Need(0, 0))
            return max(need.total + need.in_backward for need in needs)
        return max([self._for_backward, *(need.in_backward for need in needs)])

    def within_a_call(self) -> None:
        """A call that is being measured may need more than was guessed, so it is followed."""
        if self._measuring:
            self._sample(gpu_memory.read(self._gpu))
            is_in_backward = watching.is_within_backward()
            needed = self._need_of_the_backward() / 2 if is_in_backward else MARGIN * self._capacity
            if self._free < needed and self._kept:
                self.make_room(needed)

    def note_arrival(self, gradient: Gradient, is_new: bool) -> None:
        """Without calls to go by, each backward may follow a clearing of the gradients."""
        backward, last = watching.backward_id(), self._backward
        if last is None or (backward != last and not self._calls):
            self._backward = backward
            self._take_stock(leaving_out=gradient if is_new else None)
        elif self._measuring or self._unread > _BETWEEN_READINGS * self._capacity:
            self._sample(gpu_memory.read(self._gpu))

    def keeps(self, gradient: Gradient) -> bool:
        """Decides about a gradient that has just arrived, and is on the GPU."""
        if id(gradient) in self._kept:
            return True
        self._unread += (nbytes := gradient.nbytes)
        is_sure = bool(self._calls) and self._kept_bytes + nbytes <= self._most_kept
        if self._free - self._unread + nbytes < (0 if is_sure else self._need_of_the_backward()):
            self._has_overflowed = True
            return False
        self._kept.add(id(gradient))
        self._kept_bytes += nbytes
        return True


_keepers: dict[Account, Keeper] = {}
_hook: list[RemovableHandle] = []


def is_worth_watching(gpu: int, nbytes: float) -> bool:
    return gpu_memory.has_statistics() and nbytes >= _NOT_WORTH_WATCHING * gpu_memory.limit(gpu)


def join(account: Account, gradient: Gradient) -> Keeper:
    if account not in _keepers:
        _keepers[account] = Keeper(account.gpu)
    if not _hook:
        # OptimizedModule.__call__ warns that the hook also runs for it, which does no harm.
        warnings.filterwarnings("ignore", watching.GLOBAL_HOOK_WARNING)
        _hook.append(register_module_forward_pre_hook(_before_forward))
    _keepers[account].gradients[gradient] = None
    return _keepers[account]


def leave(gradient: Gradient) -> None:
    for account, keeper in list(_keepers.items()):
        keeper.gradients.pop(gradient, None)
        if not keeper.gradients:
            _keepers.pop(account, None)
    while _hook and not _keepers:
        _hook.pop().remove()


def _that_may_act() -> list[Keeper]:
    """In a backward each GPU has its own thread, which is not adding to a gradient just now."""
    if not _keepers or cuda_graphs.is_capturing():
        return []
    if not watching.is_within_backward():
        return [k for (_, thread), k in list(_keepers.items()) if thread == threading.get_ident()]
    found = [k for (gpu, _), k in list(_keepers.items()) if gpu == torch.cuda.current_device()]
    return found if len(found) == 1 else []


def is_watching() -> bool:
    return bool(_keepers)


def gradients_without_room() -> int:
    """Counts the bytes that have to leave their GPUs even if a job needs nothing else."""
    return sum(keeper.bytes_without_room() for keeper in _that_may_act())


def make_room_everywhere(nbytes: int) -> None:
    for keeper in _that_may_act():
        keeper.make_room(nbytes)


def end_the_step() -> None:
    for keeper in () if watching.is_within_backward() else _that_may_act():
        keeper.end_the_micro_batch()


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling() or not (keepers := _that_may_act()):
        return
    kwargs = None if watching.is_within_backward() else watching.keywords_of_an_outermost_call()
    for keeper in keepers:
        if kwargs is None:
            keeper.within_a_call()
        else:
            # A loss or a metric may be built anew for each call.
            name: Any = type(module), id(next(module.parameters(), None))
            keeper.before_a_call(name, Size.of((args, kwargs)))
