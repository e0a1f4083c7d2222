"""Runs an optimizer's steps and loads, one at a time."""

import contextlib
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hostadam import _core
from hostadam._config import Config
from hostadam._options import Group
from hostadam._state import pool
from hostadam._state.checkpoint import Checkpoint
from hostadam._state.profile import Profile
from hostadam._state.schema import States
from hostadam._step import clipping, lanes, stats
from hostadam._step.failure import FailureLatch
from hostadam._step.plan import FullPlan, Plan, ReadyPlan, ready_plan
from hostadam._step.request import StepRequest
from hostadam._step.residence import Residence
from hostadam._step.slow_paths import SlowPathLog
from hostadam._step.stats import StepTimes
from hostadam._step.workers import Workers
from hostadam._torch import stalls, watching
from hostadam._weights import pending
from hostadam._weights.guard import GUARD

COUNTERS = "grad_norm", "skipped_steps", "updated_elements"


class Runner:
    """The order of an optimizer's steps and loads, and all it has beside groups and state.

    It is one object because LightningOptimizer runs the optimizer's methods on itself, and an
    attribute that is set there would never reach the optimizer.
    """

    def __init__(self, config: Config) -> None:
        self.latch = FailureLatch()
        self.workers = Workers(config.num_threads, self.latch)
        self.residence = Residence(config, self.workers)
        self.times = StepTimes(0.0, 0.0, ())
        self.grad_norm: float | None = None
        self.skipped_steps = 0
        self.updated_elements = 0
        self.is_registered = self.overlaps_segments = False
        self._request: StepRequest | None = None
        self._slow_paths = SlowPathLog()
        self._pid = os.getpid()
        self._lock = threading.RLock()

    @property
    def config(self) -> Config:
        return self.residence.config

    @property
    def profile(self) -> Profile:
        return self.residence.profile

    def register(self) -> None:
        self.is_registered = True

    def overlap_segments(self) -> None:
        self.workers.start_the_background()
        self.overlaps_segments = True

    def restore_counters(self, saved: Mapping[str, Any]) -> None:
        self.grad_norm, self.skipped_steps, self.updated_elements = map(saved.__getitem__, COUNTERS)

    @contextlib.contextmanager
    def requested(self, request: StepRequest) -> Iterator[None]:
        """Has each step in the block follow `request`, whatever `step()` is given."""
        self._request = request
        try:
            yield
        finally:
            self._request = None

    def exclusive(self, state: States) -> AbstractContextManager[bool]:
        """Guards a use of the state against other threads, and refuses it in a forked child."""
        if self._pid != os.getpid():
            if any(state.values()):
                raise RuntimeError(pool.NOT_INHERITED)
            self._pid = os.getpid()
            self._lock = threading.RLock()
        return self._lock

    def synchronize(self) -> None:
        self.workers.wait()
        self.latch.check()

    def prepare_to_save(self) -> list[int] | None:
        """Waits for the update, and returns the placement for a checkpoint."""
        self.synchronize()
        return self.residence.placer.record

    @stalls.timed(stalls.UPDATE)
    def step(self, groups: list[Group], state: States, request: StepRequest) -> None:
        start = time.perf_counter()
        with self.exclusive(state):
            request, residence = self._request or request, self.residence
            if residence.profile.refusals:
                residence.profile.check(residence.config, groups)
            self.latch.check()
            if self.workers.background is not None or _core.is_any_updating():
                self._await_earlier_updates(groups)
            residence.begin_a_step(groups, state)
            plan = self._plan(groups, state, request)

            self.grad_norm, norm_seconds = None, 0.0
            if (limit := residence.config.max_grad_norm) is not None:
                norm_start = time.perf_counter()
                request = self._clipped(request, plan, groups, limit)
                norm_seconds = time.perf_counter() - norm_start
            seconds: stats.NativeSeconds = ()
            if request.overflowed or not math.isfinite(self.grad_norm or 0.0):
                self._skip(warn=not request.overflowed)
            else:
                try:
                    seconds = stats.profiled("update", self._apply)(plan, request, state)
                except BaseException as error:
                    self.latch.reraise(error)
            self.times = StepTimes(time.perf_counter() - start, norm_seconds, seconds)
        for message in self.workers.engine.take_warnings():
            warnings.warn(f"hostadam: {message}", RuntimeWarning, stacklevel=1)

    def _await_earlier_updates(self, groups: list[Group]) -> None:
        """Another optimizer may have stepped the same weights."""
        if self.workers.background is not None:
            self.workers.background.await_update()
        pending.settle([group["params"] for group in groups])
        GUARD.rest_if_idle()

    def _plan(self, groups: list[Group], state: States, request: StepRequest) -> Plan:
        """Checks every tensor of a step, and writes nothing."""
        residence = self.residence
        is_usual = request.segments is None and not residence.has_choices
        if is_usual and (ready := ready_plan(groups, state)):
            return ready
        with torch.no_grad():
            plan = FullPlan(groups, state, residence)
        if request.segments is not None:
            plan.check_for_segments()
        return plan

    def _apply(self, plan: Plan, request: StepRequest, state: States) -> stats.NativeSeconds:
        if isinstance(plan, ReadyPlan):
            if self.residence.is_hooked:
                self.residence.note_step(plan.params)
            return self._write(plan, request, None)
        self._prepare(plan)
        if request.segments is not None and self.overlaps_segments:
            return self._write(plan, request, lanes.Later(self.workers.start_the_background(), []))
        # A backward may run on a thread of its own, and goes on using the weights in native code.
        may_be_left = self.residence.may_leave_the_update_pending and not plan.copied_weights
        if may_be_left and not watching.is_within_backward():
            return self._write_later(plan, request, state)
        self.workers.wait()
        return self._write(plan, request, None)

    def _write(
        self, plan: Plan, request: StepRequest, later: lanes.Later | None
    ) -> stats.NativeSeconds:
        seconds = lanes.write(plan, request, self.workers.engine, self.latch, later)
        self.updated_elements += plan.batch.elements
        return seconds

    def _write_later(
        self, plan: FullPlan, request: StepRequest, state: States
    ) -> stats.NativeSeconds:
        """Updates first the weights that cannot be watched, and waits for those alone."""
        params = plan.params
        tensors, unwatched = self.residence.aliases.find(params)
        order = self.residence.order(params, first=set(unwatched))
        # The state of a weight on a GPU has a class of its own, which waits by itself.
        entries = (entry.values() for entry in state.values() if isinstance(entry, dict))
        arrays = [a for values in entries for a in values if type(a) is Tensor and a.ndim]
        # This thread is watched first, in case Ctrl-C comes right after the write.
        GUARD.arm(queue := self.workers.start_the_background(), [])
        try:
            return self._write(plan, request, lanes.Later(queue, order))
        finally:
            GUARD.arm(queue, [*tensors, *arrays])
            if unwatched:
                pending.settle([params[i] for i in unwatched])

    @torch.no_grad()
    def _prepare(self, plan: FullPlan) -> None:
        if plan.needs_preparing:
            self._slow_paths.report(plan)
            if plan.has_unready_tensors:
                self.workers.wait()
            plan.prepare(self.workers.store, self.profile, self.latch)
        self.residence.note_step(plan.params)

    @torch.no_grad()
    def _norm(self, plan: Plan, groups: list[Group]) -> float:
        self.residence.gradients.note_norm()
        self.workers.wait()
        params = (param for group in groups for param in group["params"])
        ranks, engine = self.config.grad_norm_group, self.workers.engine
        return clipping.global_norm(*plan.gradients(), params, ranks, engine)

    def _clipped(
        self, request: StepRequest, plan: Plan, groups: list[Group], limit: float
    ) -> StepRequest:
        multiplier = request.grad_multiplier
        self.grad_norm = abs(multiplier) * stats.profiled("grad_norm", self._norm)(plan, groups)
        factor = clipping.clip_factor(self.grad_norm, limit)
        return StepRequest(multiplier * factor, *request[1:])

    def _skip(self, warn: bool) -> None:
        self.skipped_steps += 1
        if warn:
            warnings.warn(
                f"hostadam: skipped a step because the gradient norm is {self.grad_norm} "
                f"({self.skipped_steps} skipped so far)",
                RuntimeWarning,
                stacklevel=1,
            )

    def load(self, read: Callable[[], Checkpoint], groups: list[Group], state: States) -> None:
        """Replaces the groups' settings and the state in place."""
        with self.exclusive(state):
            # A failure is no obstacle here, since a load is the way to recover from one.
            with contextlib.suppress(_core.PartialStep):
                self.workers.wait()
            saved = read()
            load = self.residence.reserve(saved, state)
            if self.latch.reason is not None:
                self.residence.gradients.drop_offloaded()
            self.latch.set("loading a state dict was interrupted")
            for group, settings in zip(groups, saved.groups, strict=True):
                group.clear()
                group.update(settings)
            load.finish(state)
            self.latch.reset()
            self.residence.follow(groups, state)
