"""Keeps an optimizer's gradients and state where its Placement says."""

import logging
import math
import threading
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from hostadam import _features, _options
from hostadam._config import NO_OVERLAP, Config
from hostadam._features import Feature
from hostadam._gradients import keeper, replicas
from hostadam._gradients.gradients import Gradients, bring_back
from hostadam._gradients.hooks import Rule
from hostadam._gradients.offloader import Noise, Offloader
from hostadam._options import AUTO, Group, Precision
from hostadam._placement import gpu_budget
from hostadam._state import entries, loading, schema
from hostadam._state.checkpoint import Checkpoint
from hostadam._state.conversion import Wanted
from hostadam._state.profile import Profile
from hostadam._state.schema import States
from hostadam._step.placer import Placer
from hostadam._step.workers import Workers
from hostadam._torch import gpu_memory, layouts, shards, watching
from hostadam._weights.aliases import Aliases

UNDER_FSDP1 = "hostadam cannot overlap under FSDP1, whose hooks see unreduced gradients; use FSDP2"
# DDP's Reducer rebuilds its buckets in the second forward, or with static_graph in the third. An
# update that was still reading the old buckets would keep them on the GPU beside the new ones.
_DDP_WARMUP_STEPS = 2

_log = logging.getLogger("hostadam")


def _hooks_depend_on(config: Config) -> tuple[Any, ...]:
    watches = config.overlap or config.may_offload_gradients
    return watches, config.offload_gradients, config.bytes_in_flight, config.accumulation_dtype


def _asks_for_hooks(config: Config) -> bool:
    has_wide_sums = config.may_offload_gradients and config.accumulation_dtype == "float32"
    return config.overlap or config.offloads_gradients or has_wide_sums


def _gpus_worth_watching(groups: list[Group], are_all: bool) -> set[int]:
    sizes = Counter[int]()
    for param in (p for group in groups for p in group["params"] if p.is_cuda):
        if not torch.nn.parameter.is_lazy(param) and (part := shards.local(param)).is_cuda:
            sizes[part.device.index] += part.numel() * part.element_size()
    return {
        gpu for gpu, n in sizes.items() if keeper.is_worth_watching(gpu, math.inf if are_all else n)
    }


class Residence:
    """An optimizer's options, the Placement that follows from them, and the moves that it needs."""

    def __init__(self, config: Config, workers: Workers) -> None:
        self.profile, self.placer, self._workers = Profile(), Placer(), workers
        self.gradients, self.aliases = Gradients(), Aliases()
        self.is_hooked = self._shares_weights = self._has_replicas = False
        # With "auto", `gpu_state_bytes` is 0 until the first step has shown what is free.
        self.awaits_a_budget = self._has_stepped = False
        self._watched_gpus: set[int] = set()
        self._steps, self._thread = 0, threading.get_ident()
        self._use(config)

    def _use(self, config: Config) -> None:
        if config.gpu_state_bytes == AUTO:
            self.awaits_a_budget, config = True, config.with_options({"gpu_state_bytes": 0})
        self.config = config
        # Without any, all state is on the host, and step() waits.
        self.has_choices = bool(config.gpu_state_bytes or _asks_for_hooks(config))

    def configure(self, config: Config) -> None:
        """Takes other options. Call `follow` afterwards if they concern the gradients."""
        self.profile.check(config, [])
        if self.is_hooked and _hooks_depend_on(config) != _hooks_depend_on(self.config):
            self._workers.wait()
            self.gradients.close(brings_back=not config.may_offload_gradients)
            self.gradients, self.is_hooked = Gradients(), False
        self._use(config)

    def set_profile(self, profile: Profile, groups: list[Group]) -> None:
        """Overlap gives way to a framework that rules it out. Any other conflict is an error."""
        config = self.config if profile.allows("overlap") else self.config.with_options(NO_OVERLAP)
        profile.check(config, groups)
        self.configure(config)
        self.profile = profile

    @torch.no_grad()
    def follow(self, groups: list[Group], state: States, is_for_a_step: bool = False) -> None:
        """Takes notice of parameters that have been added, swapped, moved, wrapped or unfrozen.

        Only for a step does it choose state for the GPU, which the plan then moves there.
        """
        self._watched_gpus = set()
        if self.config.offload_gradients == AUTO or self.awaits_a_budget:
            self._watched_gpus = _gpus_worth_watching(groups, self.awaits_a_budget)
        if not (self.has_choices or self._watched_gpus or self.is_hooked):
            return
        had_gpu_state = self.placer.with_state_on_the_gpu()
        if self.placer.update(groups, self.config, self._rank if is_for_a_step else None):
            self._take_stock()
            self._bring_state_to_the_host(had_gpu_state, groups, state)
        for key in self.placer.with_state_on_the_gpu():
            bring_back(self.placer.params[key])
        if self.is_hooked or self._watched_gpus or _asks_for_hooks(self.config):
            self._hook(groups, state)

    def begin_a_step(self, groups: list[Group], state: States) -> None:
        if not watching.is_within_backward():
            self._thread = threading.get_ident()
        if self.is_hooked:
            keeper.end_the_step()
        if self.awaits_a_budget and self.profile.allows("gpu_state_bytes"):
            self.awaits_a_budget = False
            spare = self.gradients.spare_gpu_bytes()
            budget = gpu_budget.agreed(spare, next(iter(self._watched_gpus), None))
            self._use(self.config.with_options({"gpu_state_bytes": budget}))
        if self.has_choices or self.is_hooked or not self._has_stepped:
            self._has_stepped = True
            self.follow(groups, state, is_for_a_step=True)

    def _rule(self, param: Tensor) -> Rule:
        """A sum on the GPU is torch's, so one that is to be wider has to be made on the host."""
        # A weight on the CPU may be swapped in for its turn.
        gpu = param.device.index if param.is_cuda else min(self._watched_gpus, default=-1)
        account = keeper.Account(gpu, self._thread) if gpu in self._watched_gpus else None
        if self.config.offload_gradients != AUTO:
            return Rule(self.placer.offloads_the_gradient(param), account=account)
        stays = replicas.is_replicated(param) or self.placer.keeps_state_on_the_gpu(param)
        if self.config.accumulation_dtype == "float32" and param.dtype.itemsize < 4:
            return Rule(not stays, account=account)
        return Rule(account is not None and not stays, only_if_short=True, account=account)

    def _rank(self, param: Tensor) -> float:
        """Overlap cannot hide the update of what a forward needs first, so that state is the most
        wanted on the GPU. Ranks must agree, even if they have used different parameters."""
        is_shared = replicas.is_replicated(param) or shards.is_dtensor(param)
        return self.gradients.arrivals.rank(param) if self.config.overlap and not is_shared else 0

    def _take_stock(self) -> None:
        params = list(self.placer.params.values())
        weights = [shards.local(p) for p in params if not torch.nn.parameter.is_lazy(p)]
        self._shares_weights = layouts.share_memory(weights)
        self._has_replicas = any(map(replicas.is_replicated, params))
        self.aliases.follow(params)
        if _hooks_depend_on(self.config)[0] and any(map(shards.is_fsdp1, params)):
            if _asks_for_hooks(self.config):
                _log.warning("%s. Training goes on without overlap", UNDER_FSDP1)
            self.configure(self.config.with_options(NO_OVERLAP))
            self._watched_gpus = set()

    def _bring_state_to_the_host(self, had: set[int], groups: list[Group], state: States) -> None:
        """This makes room before the plan moves other state to the GPU."""
        left = had - self.placer.with_state_on_the_gpu()
        for group in groups if left else ():
            for param in (p for p in group["params"] if id(p) in left and state.get(p)):
                self._workers.wait()
                entries.check(state[param], param)
                amsgrad = schema.has_maximum(state[param], group["amsgrad"])
                wanted = Wanted(param, state[param], amsgrad, Precision.of(group))
                (state[param],) = self._workers.store.prepare([wanted], self.profile)

    def _hook(self, groups: list[Group], state: States) -> None:
        if not self.is_hooked:
            workers, offloader = self._workers, None
            background = workers.start_the_background()
            if self.config.may_offload_gradients:
                offloader = Offloader(background, workers.engine, workers.store, self.config)
            self.gradients, self.is_hooked, self._steps = Gradients(offloader), True, 0
        self.gradients.follow(self.placer.params, self._rule)
        if self.config.offload_gradients == AUTO and self._watched_gpus:
            share = gpu_budget.IN_FLIGHT * min(map(gpu_memory.limit, self._watched_gpus))
            self.gradients.limit_bytes_in_flight(min(self.config.bytes_in_flight, int(share)))

        def noise(group: Group, param: Tensor) -> Noise:
            """It depends only on what a checkpoint holds, so a resumed run has the same bits."""
            steps = (state.get(param) or {}).get("step", 0)
            return Noise(_options.seed("seed", group.get("seed", 0)), int(steps) + 1)

        self.gradients.seed_the_sums((p, noise(g, p)) for g in groups for p in g["params"])

    def note_step(self, params: list[Tensor]) -> None:
        self._steps += 1
        self.gradients.note_step(params)

    @property
    def may_leave_the_update_pending(self) -> bool:
        is_warming_up = self._has_replicas and self._steps <= _DDP_WARMUP_STEPS
        is_safe = not (is_warming_up or self.gradients.took_foreign_gradients)
        return self.config.overlap and is_safe and Feature.OVERLAP not in _features.unavailable

    def order(self, params: list[Tensor], first: set[int]) -> list[int]:
        """Returns the positions in the order of the next forward, unless their order matters."""
        order = list(range(len(params)))
        if not self._shares_weights:
            rank = self.gradients.arrivals.rank
            order.sort(key=lambda i: (i not in first, rank(params[i])))
        return order

    def reserve(self, saved: Checkpoint, state: States, adopts: bool = False) -> loading.Load:
        """Places a checkpoint's state and reserves its memory. An error changes nothing."""
        with self.placer.tentatively():
            if self.config.gpu_state_bytes:
                # Without state, the first step chooses, as it does for a new optimizer.
                rank = (lambda _: 0) if saved.entries else None
                self.placer.update(saved.groups, self.config, rank, saved.gpu_state or [])
                self._take_stock()
            profile = self.profile._replace(keeps_views=False) if adopts else self.profile
            on_gpu = self.placer.keeps_state_on_the_gpu
            return loading.Load(saved, state, self._workers.store, profile, on_gpu)

    def create_state(self, groups: list[Group], state: States) -> None:
        """Gives each parameter that is trained a state of zeros."""
        trained = [(p, group) for group in groups for p in group["params"] if p.requires_grad]
        for param, group in trained:
            schema.check_suits(param, Precision.of(group))
        self.follow(groups, state, is_for_a_step=True)
        wanted = [
            Wanted(p, {}, g["amsgrad"], Precision.of(g), self.placer.keeps_state_on_the_gpu(p))
            for p, g in trained
        ]
        self._workers.wait()
        states = self._workers.store.prepare(wanted, self.profile)
        state.update(zip((one.param for one in wanted), states, strict=True))
