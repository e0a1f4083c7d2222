"""The executor that leaves the update to the background, in the order of the next forward."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hostadam import _core, _options
from hostadam._options import Group
from hostadam._overlap import early, replicas
from hostadam._overlap.gradient_operators import OffloadedGradient
from hostadam._overlap.guard import Guard
from hostadam._overlap.hooks import ParameterHooks, gradient_of
from hostadam._overlap.host_gradient import HostGradient
from hostadam._overlap.offloader import Offloader
from hostadam._overlap.settings import UNDER_FSDP1, Settings
from hostadam._step.executors import Executor
from hostadam._step.plan import FullPlan, Plan, States
from hostadam._step.request import StepRequest
from hostadam._step.runner import Runner
from hostadam._step.stats import NativeSeconds
from hostadam._torch import layouts, private, shards

# DDP rebuilds its buckets in the second forward, or with static_graph in the third. An update that
# was still reading the old buckets would keep them on the GPU beside the new ones.
_DDP_WARMUP_STEPS = 2

_log = logging.getLogger("hostadam")


def _weakly(method: Any) -> Callable[..., Any]:
    """The model must not keep a dropped optimizer alive. A call then returns None."""
    owner, function = weakref.ref(method.__self__), method.__func__
    return lambda *args: None if (alive := owner()) is None else function(alive, *args)


class Overlap(Executor):
    def __init__(self, runner: Runner, settings: Settings) -> None:
        super().__init__(runner.engine, runner.latch, runner.gpu_state)
        self.settings = settings
        self._runner = weakref.proxy(runner)
        self._background = _core.Background(
            runner.engine, Tensor, settings.bytes_in_flight, runner.latch.set
        )
        self._offloader = Offloader(
            self._background,
            runner.engine,
            runner.store,
            settings.bytes_in_flight,
            getattr(torch, runner.accumulation_dtype),
            _weakly(self._noise_key),
        )
        self._guard = Guard(self._background)
        self._early = early.EarlyUpdates(self._background)
        self._micro_batches = settings.micro_batches
        # A trainer multiplies by 1 when it only logs the norm, which says nothing of later steps.
        self._is_told_by_a_trainer = False
        self._hooks: dict[int, ParameterHooks] = {}
        self._params: dict[int, Tensor] = {}
        self._group_of: dict[int, int] = {}
        # These parameters have had more gradients than backward calls, as a shared weight does
        # under reentrant checkpointing.
        self._never_early: set[int] = set()
        self._shares_weights = self._is_closed = False
        self._steps = self._early_updates = 0
        weakref.finalize(self, _release, self._hooks, self._guard).atexit = False
        self.follow_groups()

    @property
    def is_closed(self) -> bool:
        """Another optimizer closes it by taking over the same parameters."""
        return self._is_closed

    @property
    def is_optional(self) -> bool:
        return self.settings.is_optional

    @property
    def has_begun_a_step(self) -> bool:
        return bool(self._early)

    @property
    def gradient_bytes(self) -> int:
        return sum(hooks.inbox.nbytes for hooks in self._hooks.values() if hooks.inbox)

    def hidden_state(self) -> States:
        return self._early.hidden_state()

    def stats(self) -> dict[str, float]:
        return {**self._guard.stats(self._engine), "early_updates": self._early_updates}

    def expect_micro_batches(self, count: int) -> None:
        """A trainer gives the step's number of backward calls before the last, and otherwise 0."""
        self._micro_batches, self._is_told_by_a_trainer = count, True

    def follow_groups(self) -> None:
        """Hooks the parameters that have been added, swapped in or unfrozen."""
        groups = self._runner.owner().param_groups
        params = {id(p): p for group in groups for p in group["params"] if p.is_leaf}
        self._group_of = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
        for key in self._hooks.keys() - params.keys():
            self._hooks.pop(key).remove()
        self._params = params
        new = [p for key, p in params.items() if key not in self._hooks and p.requires_grad]
        offloader = self._offloader if self.settings.offload_gradients else None
        for param in new:
            self._hooks[id(param)] = ParameterHooks(
                param, offloader, _weakly(self._start_early), _weakly(self.close)
            )

    def _place_of(self, param: Tensor | None) -> tuple[Group, int] | None:
        """Returns the parameter's group and that group's index."""
        groups, index = self._runner.owner().param_groups, self._group_of.get(id(param))
        return None if index is None or index >= len(groups) else (groups[index], index)

    def _noise_key(self, param: Tensor | None, micro_batch: int) -> int | None:
        """It depends only on what a checkpoint holds, so that a resumed run has the same bits."""
        if (place := self._place_of(param)) is None:
            return None
        steps = (self._runner.owner().state.get(param) or {}).get("step", 0)
        seed = _options.seed(place[0].get("seed", 0))
        return _core.accumulation_noise_key(seed, int(steps) + 1, micro_batch)

    def _start_early(self, gradient: HostGradient, values: Tensor, noise_key: int | None) -> bool:
        if not self._micro_batches or (param := gradient.inbox.param()) is None:
            return False
        if self._early.includes(param):
            early.fail("a parameter got more gradients than micro_batches")
        key, seen = id(param), self._offloader
        is_scaled = seen.was_rescaled if self._is_told_by_a_trainer else seen.was_multiplied
        if (
            gradient.count + 1 != self._micro_batches
            # The first step makes the state, and shows what the loop does with its gradients.
            or not gradient.inbox.usual_count
            or key in self._never_early
            or seen.was_read
            or is_scaled
            or self._shares_weights
            or self._runner.max_grad_norm is not None
        ):
            return False
        if (place := self._place_of(param)) is None:
            return False
        entry = self._runner.owner().state.get(param)

        has_begun = self._early.start(param, gradient, place, entry, values, noise_key)
        self._early_updates += has_begun
        return has_begun

    def wait(self) -> None:
        self._guard.wait_and_disarm()
        self._background.await_all()

    def check_between_steps(self, event: str) -> None:
        if self._early:
            early.fail(event)

    @torch.no_grad()
    def plan(self, groups: list[Group], state: States, request: StepRequest) -> Plan:
        if request.weight_copy is not None:
            raise RuntimeError("hostadam: call overlap(None) before DeepSpeed steps this optimizer")
        if request.grad_multiplier != 1.0 or request.overflowed:
            self.check_between_steps("step() was given a gradient scale")
        if self._runner.max_grad_norm is not None:
            self.check_between_steps("max_grad_norm was set")
            self._offloader.note_norm()
        self._guard.wait_and_disarm()
        self._early.check(groups, state, gradient_of)
        if self._gpu_state.budget:
            self._keep_gradients_beside_their_state()
        return FullPlan(groups, state, False, self._readable, self._gpu_state)

    def _keep_gradients_beside_their_state(self) -> None:
        """A gradient comes back if it left before its state was chosen for the GPU."""
        for key, hooks in self._hooks.items():
            param = self._params[key]
            hooks.keep_on_device(stays := param in self._gpu_state)
            if stays and type(part := shards.local(param.grad)) is OffloadedGradient:
                param.grad = shards.sharded_like(param, part.as_ordinary())

    def _arrival_rank(self, param: Tensor) -> int:
        """A forward first uses the parameter whose gradient came last."""
        hooks = self._hooks.get(id(param))
        return 0 if hooks is None else -hooks.last_arrival

    def forward_rank(self, param: Tensor) -> float:
        # Replicas must all make the same choice, even if they have used different parameters.
        return 0 if replicas.is_replicated(param) else self._arrival_rank(param)

    def _readable(self, grad: Tensor) -> Any:
        """Returns what the kernel is to read for this gradient."""
        if type(grad) is not OffloadedGradient:
            return grad.clone()
        gradient = grad.on_host
        if gradient is None or not (grad.is_original and gradient.belongs_to(self._offloader)):
            return grad.read()
        return gradient.for_the_update()

    @torch.no_grad()
    def apply(self, plan: Plan, request: StepRequest) -> NativeSeconds:
        assert isinstance(plan, FullPlan)
        params, multiplier = plan.params, request.grad_multiplier
        is_under_fsdp1 = self._learn_from(params)
        private.increment_versions(params)
        self._guard.arm()
        submit = functools.partial(
            plan.batch.submit, self._background, multiplier, self._order(params)
        )
        # The usual step is this one native call, so a signal handler never finds it half done.
        if plan.has_other_writes:
            self._latch.write(submit)
            self._finish_writes(plan, multiplier)
        else:
            submit()
        self._early.forget()
        if is_under_fsdp1:
            _log.warning("%s. Training goes on without overlap", UNDER_FSDP1)
            self.close()
        elif self._steps <= _DDP_WARMUP_STEPS and any(map(replicas.is_replicated, params)):
            self._background.await_update()
        return []

    def _learn_from(self, params: list[Tensor]) -> bool:
        """Notes what the next step can expect. Returns true if FSDP1 has taken the parameters."""
        self._steps += 1
        self._offloader.note_step()
        hooked = len(self._hooks)
        self.follow_groups()
        for param in params:
            if (gradient := gradient_of(param)) is not None:
                gradient.inbox.note_step(gradient.count)
                if gradient.count > self._micro_batches > 0:
                    self._never_early.add(id(param))
        if self._steps > 1 and len(self._hooks) == hooked:
            return False
        self._shares_weights = layouts.share_memory(list(map(shards.local, self._params.values())))
        return any(map(shards.is_fsdp1, params))

    def _order(self, params: list[Tensor]) -> list[int]:
        order = list(range(len(params)))
        if not self._shares_weights:
            order.sort(key=list(map(self._arrival_rank, params)).__getitem__)
        return order

    def abandon_step(self) -> None:
        """Drops the gradients that a failure or an early update has spoilt."""
        is_spoilt = self._latch.reason is not None or bool(self._early)
        self._early.forget()
        for param in self._params.values():
            if is_spoilt and gradient_of(param) is not None:
                param.grad = None

    def close(self) -> None:
        """Puts each gradient back on its device, unless an early update has used it up."""
        self.check_between_steps("overlap was turned off between backward and step()")
        self.wait()
        for param in self._params.values():
            if type(part := shards.local(param.grad)) is OffloadedGradient:
                gradient = part.on_host
                param.grad = None
                if gradient is None or gradient.buffer.contents is not _core.Contents.USED_UP:
                    param.grad = shards.sharded_like(param, part.as_ordinary())
        _remove(self._hooks)
        self._is_closed = True


def _remove(hooks: dict[int, ParameterHooks]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


def _release(hooks: dict[int, ParameterHooks], guard: Guard) -> None:
    """Lets go of the model when its optimizer has been dropped."""
    _remove(hooks)
    guard.release_tensors()
