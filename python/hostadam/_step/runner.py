"""Runs an optimizer's steps and loads, one at a time."""

import atexit
import contextlib
import functools
import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from hostadam import _core, _options
from hostadam._host import cores
from hostadam._options import Group
from hostadam._state import pool, schema
from hostadam._state.checkpoint import Checkpoint, SavedEntry
from hostadam._state.conversion import Wanted
from hostadam._state.loading import Load
from hostadam._state.profile import Profile
from hostadam._state.store import Store
from hostadam._step import clipping, norm_groups, stats
from hostadam._step.executors import Executor
from hostadam._step.failure import FailureLatch
from hostadam._step.gpu_state import GpuState
from hostadam._step.plan import FullPlan, Plan, States
from hostadam._step.request import StepRequest
from hostadam._step.slow_paths import SlowPathLog
from hostadam._step.stats import StepTimes

_FEWEST_CORES_TO_SPARE_ONE = 4


atexit.register(_core.notify_exit)


class Runner:
    """Holds what an optimizer has beside its groups and its state.

    It is one object because wrappers such as Lightning's run the optimizer's methods on themselves,
    and an attribute that is set there would never reach the optimizer.
    """

    def __init__(
        self,
        num_threads: Any,
        max_grad_norm: Any,
        grad_norm_group: Any,
        accumulation_dtype: Any,
        gpu_state_bytes: Any,
    ) -> None:
        self.accumulation_dtype = _options.accumulation_dtype(accumulation_dtype)
        self.gpu_state = GpuState(gpu_state_bytes)
        self.num_threads = _options.positive_integer(num_threads, "num_threads")
        self.profile = Profile()
        self.set_max_grad_norm(max_grad_norm)
        self.set_grad_norm_group(grad_norm_group)
        _core.Engine(1)  # A bad HOSTADAM_ISA shows now.
        self._thread_limit = self.num_threads or _options.positive_integer(
            os.environ.get("HOSTADAM_NUM_THREADS") or None, "HOSTADAM_NUM_THREADS"
        )
        self.times = StepTimes(0.0, 0.0, [])
        self.grad_norm: float | None = None
        self.skipped_steps = 0
        self.updated_elements = 0
        self.latch = FailureLatch()
        self._executor: Executor | None = None
        # It returns the optimizer, whose groups and state a hook during backward has to look up.
        self.owner: Callable[[], Any] = lambda: None
        self._request: StepRequest | None = None
        self._slow_paths = SlowPathLog()
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def settings(self) -> dict[str, Any]:
        """Returns what a pickled optimizer keeps, as built-in values."""
        names = "num_threads", "max_grad_norm", "grad_norm", "skipped_steps", "updated_elements"
        return {
            **{name: getattr(self, name) for name in names},
            "grad_norm_group": norm_groups.described(self.grad_norm_group),
            "profile": self.profile._asdict(),
            "accumulation_dtype": self.accumulation_dtype,
            "gpu_state_bytes": self.gpu_state.budget,
            "overlap": self.overlaps_optionally,
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Runner":
        self = cls(
            settings["num_threads"],
            settings["max_grad_norm"],
            None,
            settings["accumulation_dtype"],
            settings["gpu_state_bytes"],
        )
        self.grad_norm_group = settings["grad_norm_group"]
        self.grad_norm = settings["grad_norm"]
        self.skipped_steps = settings["skipped_steps"]
        self.updated_elements = settings["updated_elements"]
        self.profile = Profile(**settings["profile"])
        return self

    def bind(self, optimizer: Any) -> None:
        self.owner = weakref.ref(optimizer)
        self.follow_groups()

    def follow_groups(self) -> None:
        if self._executor is not None and not self._executor.is_closed:
            self._executor.follow_groups()

    @property
    def overlaps_optionally(self) -> bool:
        return self._executor is not None and self.executor.is_optional

    def set_max_grad_norm(self, value: Any) -> None:
        if (limit := _options.norm_limit(value)) is not None:
            self.profile.check("max_grad_norm")
        self.max_grad_norm = limit

    def set_grad_norm_group(self, value: Any) -> None:
        self.grad_norm_group = norm_groups.parse(value)

    def set_profile(self, profile: Profile, groups: list[Group]) -> None:
        self._check_profile(profile, groups)
        if self.overlaps_optionally and not profile.allows("overlap"):
            self.replace_executor(None)
        self.profile = profile

    def _check_profile(self, profile: Profile, groups: list[Group]) -> None:
        if self.max_grad_norm is not None:
            profile.check("max_grad_norm")
        if self.gpu_state.budget:
            profile.check("gpu_state_bytes")
        for group in groups:
            profile.check_group(group)

    @functools.cached_property
    def _engine_and_store(self) -> tuple[_core.Engine, Store]:
        """They are made at first use, when the launcher has spoken and the GPU is chosen."""
        share = cores.share()
        threads = self._thread_limit or share.threads
        cpus = share.cpus if threads <= len(share.cpus) else []
        # Background work leaves a core to the thread that launches the GPU's work.
        fewer = share.threads - 1 if threads >= share.threads >= _FEWEST_CORES_TO_SPARE_ONE else 0
        engine = _core.Engine(threads, cpus, share.numa_node, fewer)
        return engine, Store(engine, share.numa_node)

    @property
    def engine(self) -> _core.Engine:
        return self._engine_and_store[0]

    @property
    def store(self) -> Store:
        return self._engine_and_store[1]

    @property
    def executor(self) -> Executor:
        if self._executor is None or self._executor.is_closed:
            self._executor = Executor(self.engine, self.latch, self.gpu_state)
        return self._executor

    def replace_executor(self, make: Callable[[], Executor] | None) -> None:
        """Closes the present executor first. None brings back the immediate one."""
        if self._executor is not None and not self._executor.is_closed:
            self._executor.close()
        self._executor = None
        self._executor = None if make is None else make()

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
        if self._executor is not None:
            self._executor.wait()
        self.latch.check()

    def check_between_steps(self, event: str) -> None:
        if self._executor is not None:
            self._executor.check_between_steps(event)

    def savable(self, state: States) -> Any:
        """Waits for the update, and returns the state as a checkpoint is to hold it."""
        self.synchronize()
        self.check_between_steps("the state was read between backward and step()")
        if not self.gpu_state:
            return state
        return self.gpu_state.with_the_groups_keys(state, self.store, self.profile)

    def step(self, groups: list[Group], state: States, request: StepRequest) -> None:
        start = time.perf_counter()
        with self.exclusive(state):
            request, executor = self._request or request, self.executor
            if self.profile.refusals:
                self._check_profile(self.profile, groups)
            self.latch.check()
            if self.gpu_state.budget:
                self._arrange(groups, state)
            plan = executor.plan(groups, state, request)

            self.grad_norm, norm_seconds, calls = None, 0.0, []
            if self.max_grad_norm is not None:
                norm_start = time.perf_counter()
                request = self._clipped(request, plan, groups, self.max_grad_norm)
                norm_seconds = time.perf_counter() - norm_start
            if request.overflowed or not math.isfinite(self.grad_norm or 0.0):
                self._skip(warn=not request.overflowed)
            else:
                try:
                    calls = stats.profiled("update", self._apply)(executor, plan, request)
                except BaseException as error:
                    self.latch.reraise(error)
            self.times = StepTimes(time.perf_counter() - start, norm_seconds, calls)
        for message in self.engine.take_warnings():
            warnings.warn(f"hostadam: {message}", RuntimeWarning, stacklevel=1)

    @torch.no_grad()
    def _arrange(self, groups: list[Group], state: States) -> None:
        self.executor.wait()
        rank = None if self.executor.has_begun_a_step else self.executor.forward_rank
        self.gpu_state.arrange(groups, state, self.store, self.profile, rank)

    def _apply(self, executor: Executor, plan: Plan, request: StepRequest) -> stats.NativeSeconds:
        if plan.needs_preparing:
            assert isinstance(plan, FullPlan)
            self._slow_paths.report(plan)
            if plan.has_unready_tensors:
                executor.wait()
            with torch.no_grad():
                plan.prepare(self.store, self.profile, self.latch)
        calls = executor.apply(plan, request)
        self.updated_elements += plan.batch.elements
        return calls

    @torch.no_grad()
    def _norm(self, plan: Plan, groups: list[Group]) -> float:
        self.executor.wait()
        params = (param for group in groups for param in group["params"])
        return clipping.global_norm(*plan.gradients(), params, self.grad_norm_group, self.engine)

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

    def create_state(self, groups: list[Group], state: States) -> None:
        """Gives each parameter that is trained a state of zeros, unless there is state already."""
        with self.exclusive(state):
            if state:
                return
            trained = [(p, group) for group in groups for p in group["params"] if p.requires_grad]
            for param, group in trained:
                schema.check_suits(param, _options.Precision.of(group))
            empty = Checkpoint(groups, [SavedEntry(param, {}) for param, _ in trained], {})
            _, for_gpus = self.gpu_state.take_from(empty, state)
            on_gpus = {id(one.param) for one in for_gpus}
            wanted = [
                Wanted(param, {}, group["amsgrad"], _options.Precision.of(group))
                for param, group in trained
                if id(param) not in on_gpus
            ]
            states = self.store.prepare(wanted, self.profile)
            state.update(zip((one.param for one in wanted), states, strict=True))
            self.gpu_state.finish_load(for_gpus, groups, state, self.store, self.profile)

    def load(self, read: Callable[[], Checkpoint], groups: list[Group], state: States) -> None:
        """Replaces the groups' settings and the state in place."""
        with self.exclusive(state):
            # A failure is no obstacle here, since a load is the way to recover from one.
            with contextlib.suppress(_core.PartialStep):
                self.executor.wait()
            saved, for_gpus = self.gpu_state.take_from(read(), state)
            load = Load(saved, state, self.store, self.profile)
            self.executor.abandon_step()
            self.latch.set("loading a state dict was interrupted")
            for group, settings in zip(groups, saved.groups, strict=True):
                group.clear()
                group.update(settings)
            load.finish(state)
            self.gpu_state.finish_load(for_gpus, groups, state, self.store, self.profile)
            self.latch.reset()
