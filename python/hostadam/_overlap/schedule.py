"""When each gradient leaves its device, and when each update begins."""

import itertools
import weakref
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from hostadam import _core
from hostadam._options import Group
from hostadam._overlap import cuda_graphs
from hostadam._overlap.gradients import Slot, empty_gradient
from hostadam._overlap.guard import Guard
from hostadam._overlap.settings import Settings, is_replicated
from hostadam._step.executors import Executor
from hostadam._step.plan import FullPlan, GroupSettings, Plan, States
from hostadam._step.request import StepRequest
from hostadam._step.runner import Runner
from hostadam._step.stats import NativeSeconds
from hostadam._torch import layouts, private, shards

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


class Overlap(Executor):
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        runner: Runner,
        groups: list[Group],
        state: MutableMapping[Tensor, Any],
    ) -> None:
        super().__init__(runner.engine, runner.latch)
        self.settings = settings
        self._runner = weakref.proxy(runner)
        self.background = _core.Background(
            runner.engine, Tensor, settings.bytes_in_flight, runner.latch.set
        )
        # torch.compile's wrapper warns of any hook on all modules, and waits for everything anyway.
        self.guard = Guard(
            self.background, not any("_orig_mod" in m._modules for m in model.modules())
        )
        self._is_closed = False
        # False until a step has made the state and shown how often each gradient arrives.
        self.may_start_early = False
        self._store, self._groups, self._state = runner.store, groups, state
        self._slots: dict[int, Slot] = {}
        self._group_of: dict[int, int] = {}
        self._early_settings: dict[int, GroupSettings] = {}
        self._shares_weights = False
        self._steps_to_finish_at_once = _DDP_WARMUP_STEPS if is_replicated(model) else 0
        self._clock = itertools.count(1)
        self._hook = _Hook(self)
        self._handles: list[Any] = []
        weakref.finalize(self, _release, self._handles, self._slots, self.guard).atexit = False
        self.watch()

    @property
    def is_closed(self) -> bool:
        """Another optimizer closes it by taking over the same parameters."""
        return self._is_closed

    @property
    def clips(self) -> bool:
        return self._runner.max_grad_norm is not None

    def stats(self) -> dict[str, float]:
        return {
            "background_seconds": self._engine.background_seconds.update,
            "seconds_waited_for_weights": self.background.seconds_for_weights,
            "seconds_waited_for_gradients": self.background.seconds_for_gradients,
            "peak_bytes_in_flight": self.background.peak_bytes_in_flight,
        }

    @torch.no_grad()
    def plan(self, groups: list[Group], state: States, request: StepRequest) -> Plan:
        if request.weight_copy is not None:
            raise RuntimeError("hostadam cannot overlap under DeepSpeed; call overlap(None)")
        if request.grad_multiplier != 1.0:
            self.check_between_steps("step() was given a gradient scale")
        self.guard.settle()
        self.check_none_cleared()
        return FullPlan(groups, state, False, self._find_gradients)

    def _find_gradients(
        self, params: list[Tensor], grads: list[Any], settings: GroupSettings
    ) -> list[Any]:
        return list(map(self.resolve, params, grads, itertools.repeat(settings)))

    @torch.no_grad()
    def apply(self, plan: Plan, request: StepRequest) -> NativeSeconds:
        assert isinstance(plan, FullPlan)
        params = plan.params
        self._latch.write(self.submit, plan.batch, params, request.grad_multiplier)
        private.increment_versions(params)
        self._finish_writes(plan, request.grad_multiplier)
        self.watch()
        return []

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
            self._shares_weights = layouts.share_memory([shards.local(p) for _, p in params])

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
            if self._park(slot, cuda_graphs.safe_to_download(shards.local_grad(param, grad))):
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
            weight = shards.local(slot.param)
            try:
                layouts.check_pair(weight, grad)
            except ValueError:
                return False
            if slot.parked is not None:
                self.background.await_all()
            grad = layouts.restrided(grad, layouts.dense_strides(weight))
            slot.make_room(grad, self._store)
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
        param, weight = slot.param, shards.local(slot.param)
        fits = parked.tensor.dtype in (weight.dtype, torch.float32)
        if self.clips or self._shares_weights or not fits:
            return False
        index = self._group_of[id(param)]
        settings = self._early_settings.get(index) or GroupSettings.of(self._groups[index], index)
        batch = _core.Batch()
        state = shards.local_state(self._state.get(param))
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

    def resolve(self, param: Tensor, grad: Tensor, settings: GroupSettings) -> Any:
        """What step() is to use for this gradient: itself, or its ParkedGradient."""
        slot = self._slots.get(id(param))
        if slot is None or not slot.stands_in(grad):
            return grad
        if slot.received is not None:
            self._park_received(slot)
        parked = slot.parked
        assert parked is not None
        if slot.early is not None:
            weight = shards.local(param)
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

    def check_between_steps(self, event: str) -> None:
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

    def wait(self) -> None:
        self.guard.settle()
        self.background.await_all()

    def abandon_step(self) -> None:
        """For a load: drops gradients that a failure or an early update has spoilt."""
        spoilt = self._latch.reason is not None or bool(self._early_settings)
        self._end_early_updates()
        self.may_start_early = False
        for slot in self._slots.values():
            if spoilt and slot.stands_in(slot.param.grad):
                slot.param.grad = None

    def close(self) -> None:
        """Puts each gradient back in `.grad`, unless an early update has used it up."""
        self.check_between_steps("overlap was turned off between backward and step()")
        self.guard.settle()
        self.background.await_all()
        for slot in self._slots.values():
            if slot.parked is None or not slot.stands_in(stand_in := slot.param.grad):
                continue
            slot.param.grad = None
            if not slot.parked.holds_weight:
                grad = empty_gradient(shards.local(stand_in)).zero_()
                if slot.parked.accumulate:
                    grad.copy_(slot.parked.tensor)
                if slot.received is not None:
                    grad += slot.received
                slot.param.grad = shards.sharded_like(slot.param, grad)
        _remove(self._handles)
        self._slots.clear()
        self._is_closed = True

    @property
    def gradient_bytes(self) -> int:
        return sum(slot.parked.tensor.nbytes for slot in self._slots.values() if slot.parked)


_USED_UP = (
    "hostadam: with overlap(micro_batches=...) a step uses its gradients up; "
    "call zero_grad() after it"
)


def _await_fsdp_offload(param: Any) -> None:
    """Under CPUOffloadPolicy, torch 2.10 and 2.11 call the hook while the gradient's copy to the
    host is still queued on the current stream."""
    on_a_gpu_mesh = shards.is_dtensor(param) and param.device_mesh.device_type == "cuda"
    if on_a_gpu_mesh and shards.local(param).is_cpu:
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
