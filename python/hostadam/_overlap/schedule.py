"""When each gradient leaves its device, and when each update begins."""

import contextlib
import itertools
import weakref
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from hostadam import _core, _shards, _step, _tensors
from hostadam._options import Group
from hostadam._overlap import cuda_graphs
from hostadam._overlap.gradients import Slot, empty_gradient
from hostadam._overlap.guard import Guard
from hostadam._overlap.settings import Settings, is_replicated
from hostadam._pool import Pool

# DDP rebuilds its buckets in the second forward, or with static_graph in the third. An update that
# was still reading the old buckets would keep them on the GPU beside the new ones.
_DDP_WARMUP_STEPS = 2


class _Hook:
    """Holds its owner weakly: the model must not keep a dropped optimizer alive."""

    def __init__(self, owner: "Overlap") -> None:
        self.owner = weakref.ref(owner)

    def __call__(self, param: Tensor) -> None:
        if (owner := self.owner()) is not None:
            owner.on_gradient(param)


class Overlap:
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        pool: Pool,
        groups: list[Group],
        state: MutableMapping[Tensor, Any],
    ) -> None:
        self.settings = settings
        self.background = _core.Background(pool.engine, Tensor, settings.bytes_in_flight)
        # torch.compile's wrapper warns of any hook on all modules, and waits for everything anyway.
        self.guard = Guard(
            self.background, not any("_orig_mod" in m._modules for m in model.modules())
        )
        self.is_closed = False
        self.clips = False
        # False until a step has made the state and shown how often each gradient arrives.
        self.may_start_early = False
        self._pool, self._groups, self._state = pool, groups, state
        self._slots: dict[int, Slot] = {}
        self._group_of: dict[int, int] = {}
        self._early_settings: dict[int, _step.GroupSettings] = {}
        self._shares_weights = False
        self._steps_to_finish_at_once = _DDP_WARMUP_STEPS if is_replicated(model) else 0
        self._clock = itertools.count(1)
        self._hook = _Hook(self)
        self._handles: list[Any] = []
        weakref.finalize(self, _release, self._handles, self._slots, self.guard).atexit = False
        self.watch()

    def watch(self) -> None:
        """Hooks the parameters that have been added or unfrozen."""
        params = [(i, p) for i, group in enumerate(self._groups) for p in group["params"]]
        self._group_of = {id(p): i for i, p in params}
        new = {id(p): p for _, p in params if id(p) not in self._slots and p.requires_grad}
        for key, param in new.items():
            for hook in list((param._post_accumulate_grad_hooks or {}).values()):
                if isinstance(hook, _Hook) and (earlier := hook.owner()) is not None:
                    earlier.close()
            self._handles.append(param.register_post_accumulate_grad_hook(self._hook))
            self._slots[key] = Slot(param)
        if new:
            self._shares_weights = _tensors.share_memory([_shards.local(p) for _, p in params])

    def on_gradient(self, param: Tensor) -> None:
        slot = self._slots[id(param)]
        slot.last_arrival = next(self._clock)
        if not self.settings.offload_gradients or id(param) not in self._group_of:
            return
        grad = param.grad
        if slot.stands_in(grad):
            self._park_received(slot)
        elif grad is not None:
            slot.clear()
            _await_fsdp_offload(param)
            if self._park(slot, cuda_graphs.safe_to_download(_shards.local_grad(param, grad))):
                param.grad = slot.stand_in

    def _park_received(self, slot: Slot) -> None:
        if (grad := slot.received) is None:
            return
        if slot.parked is not None and slot.parked.holds_weight:
            slot.received = None
            slot.check_not_early("a parameter got more gradients than micro_batches")
            raise RuntimeError(_USED_UP)
        self._park(slot, grad)
        slot.received = None

    def _park(self, slot: Slot, grad: Tensor) -> bool:
        """False for a gradient that step() will refuse, which then stays where it is."""
        if not (slot.is_ready_for(grad) and self._submit(slot, grad)):
            weight = _shards.local(slot.param)
            try:
                _tensors.check_pair(weight, grad)
            except ValueError:
                return False
            if slot.parked is not None:
                self.background.await_all()
            grad = _tensors.restrided(grad, _tensors.dense_strides(weight))
            slot.make_room(grad, self._pool)
            if not self._submit(slot, grad):
                raise RuntimeError("hostadam: a gradient cannot be read through DLPack")
        slot.arrivals += 1
        slot.most_arrivals = max(slot.most_arrivals, slot.arrivals)
        return True

    def _submit(self, slot: Slot, grad: Tensor) -> bool:
        assert slot.parked is not None
        slot.parked.has_sum = self.clips
        is_last = slot.arrivals + 1 == self.settings.micro_batches >= slot.most_arrivals
        if is_last and self.may_start_early and self._start_early(slot, slot.parked, grad):
            return True
        return self.background.park(grad, slot.parked)

    def _start_early(self, slot: Slot, parked: _core.ParkedGradient, grad: Tensor) -> bool:
        param, weight = slot.param, _shards.local(slot.param)
        fits = parked.tensor.dtype in (weight.dtype, torch.float32)
        if self.clips or self._shares_weights or not fits:
            return False
        index = self._group_of[id(param)]
        settings = self._early_settings.get(index) or _step.GroupSettings.of(
            self._groups[index], index
        )
        batch = _core.Batch()
        state = _shards.local_state(self._state.get(param))
        if batch.add([weight], [grad], [state], *settings):
            return False
        self._early_settings[index] = settings
        # Marked first, so that Ctrl-C cannot leave an update that nobody knows of.
        slot.early = settings, weight._version, weight.data_ptr()
        try:
            batch.submit_early(self.background, parked)
        finally:
            if not parked.holds_weight:
                slot.early = None
        return slot.early is not None

    def resolve(self, param: Tensor, grad: Tensor, settings: _step.GroupSettings) -> Any:
        """What step() is to use for this gradient: itself, or its ParkedGradient."""
        slot = self._slots.get(id(param))
        if slot is None or not slot.stands_in(grad):
            return grad
        if slot.received is not None:
            self._park_received(slot)
        parked = slot.parked
        assert parked is not None
        if slot.early is not None:
            weight = _shards.local(param)
            if self.clips or slot.early != (settings, weight._version, weight.data_ptr()):
                raise RuntimeError(
                    "hostadam: with overlap(micro_batches=...) the update begins during the last "
                    "backward, but a hyperparameter or a weight has changed since. Change them "
                    "before that backward, or leave micro_batches out"
                )
        elif parked.holds_weight:
            raise RuntimeError(_USED_UP)
        elif not parked.accumulate:
            self.background.await_all()
            parked.tensor.zero_()
            parked.has_sum, parked.accumulate = False, True
        return parked

    def check_none_cleared(self) -> None:
        for slot in self._early_slots():
            if not slot.stands_in(slot.param.grad):
                slot.clear()

    def check_none_early(self, event: str) -> None:
        for slot in self._early_slots():
            slot.check_not_early(event)

    def _early_slots(self) -> list[Slot]:
        return [s for s in self._slots.values() if s.early] if self._early_settings else []

    def submit(self, batch: _core.Batch, params: list[Tensor], grad_multiplier: float) -> None:
        """A forward first uses the parameter whose gradient came last."""
        order = list(range(len(params)))
        if not self._shares_weights:
            slots = map(self._slots.get, map(id, params))
            keys = [-slot.last_arrival if slot else 0 for slot in slots]
            order.sort(key=keys.__getitem__)
        batch.submit(self.background, grad_multiplier, order)
        self._end_early_updates()
        self.may_start_early = True
        self.guard.arm()
        if self._steps_to_finish_at_once:
            self._steps_to_finish_at_once -= 1
            self.background.await_update()

    def _end_early_updates(self) -> None:
        for slot in self._early_slots():
            slot.early = None
        self._early_settings.clear()

    def drain(self) -> None:
        """Waits for everything. A failure is recorded, and not raised."""
        with contextlib.suppress(_core.PartialStep):
            self.guard.settle()
            self.background.await_all()

    def abandon_step(self) -> None:
        """For a load: drops gradients that a failure or an early update has spoilt."""
        spoilt = self.background.failure is not None or bool(self._early_settings)
        self._end_early_updates()
        self.may_start_early = False
        self.background.failure = None
        for slot in self._slots.values():
            if spoilt and slot.stands_in(slot.param.grad):
                slot.param.grad = None

    def close(self) -> None:
        """Puts each gradient back in `.grad`, unless an early update has used it up."""
        self.check_none_early("overlap was turned off between backward and step()")
        self.guard.settle()
        self.background.await_all()
        for slot in self._slots.values():
            if slot.parked is None or not slot.stands_in(stand_in := slot.param.grad):
                continue
            slot.param.grad = None
            if not slot.parked.holds_weight:
                grad = empty_gradient(_shards.local(stand_in)).zero_()
                if slot.parked.accumulate:
                    grad.copy_(slot.parked.tensor)
                if slot.received is not None:
                    grad += slot.received
                slot.param.grad = _shards.sharded_like(slot.param, grad)
        _remove(self._handles)
        self._slots.clear()
        self.is_closed = True

    @property
    def parked_bytes(self) -> int:
        return sum(slot.parked.tensor.nbytes for slot in self._slots.values() if slot.parked)


_USED_UP = (
    "hostadam: with overlap(micro_batches=...) a step uses its gradients up; "
    "call zero_grad() after it"
)


def _await_fsdp_offload(param: Any) -> None:
    """Under CPUOffloadPolicy, torch 2.10 and 2.11 call the hook while the gradient's copy to the
    host is still queued on the current stream."""
    on_a_gpu_mesh = _shards.is_dtensor(param) and param.device_mesh.device_type == "cuda"
    if on_a_gpu_mesh and _shards.local(param).is_cpu:
        torch.cuda.current_stream().synchronize()


def _release(handles: list[Any], slots: dict[int, Slot], guard: Guard) -> None:
    """Lets go of the model when its optimizer has been dropped."""
    _remove(handles)
    guard.release_tensors()
    for slot in slots.values():
        slot.release_parameter()


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
