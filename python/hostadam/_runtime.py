"""What an optimizer has beside its groups and state, and the operations that change all three."""

import atexit
import functools
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor

from hostadam import _clipping, _core, _loans, _options, _shards, _state, _stats
from hostadam._checkpoint import Loaded
from hostadam._host import cores
from hostadam._loans import Loans
from hostadam._options import Group
from hostadam._overlap.schedule import Overlap
from hostadam._pool import Pool, is_pooled
from hostadam._stats import StepTimes
from hostadam._step import Copy, ReadyStep, Step, plan

States = MutableMapping[Tensor, Any]

atexit.register(_core.notify_exit)


class Runtime:
    """Kept in one object, because wrappers such as Lightning's run the optimizer's methods on
    themselves: an attribute set there would never reach the optimizer."""

    def __init__(
        self, num_threads: int | None, max_grad_norm: float | None, grad_norm_group: Any
    ) -> None:
        self.num_threads = _options.positive_integer(num_threads, "num_threads")
        self._overlap: Overlap | None = None
        self.max_grad_norm = max_grad_norm
        self.grad_norm_group = _options.norm_group(grad_norm_group)
        _core.Engine(1)  # A bad HOSTADAM_ISA shows now.
        self._thread_limit = self.num_threads or _options.positive_integer(
            os.environ.get("HOSTADAM_NUM_THREADS") or None, "HOSTADAM_NUM_THREADS"
        )
        self.times = StepTimes()
        self.loans = Loans()
        self.grad_norm: float | None = None
        self.skipped_steps = 0
        self.updated_elements = 0
        self.int_steps = False
        self.refused_formats: set[str] = set()
        # DeepSpeed keeps views of loaded state, which must then stay where it was loaded.
        self.state_is_viewed = False
        # A gradient multiplier and a copy, for a step that DeepSpeed calls with no arguments.
        self.folded: tuple[float, Copy] | None = None
        self.failure: str | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._max_grad_norm = _options.norm_limit(value)
        if self._overlap is not None:
            self._overlap.clips = value is not None

    @property
    def overlap(self) -> Overlap | None:
        """Another optimizer closes it by taking over the same parameters."""
        return None if self._overlap is None or self._overlap.is_closed else self._overlap

    def replace_overlap(self, make: Callable[[], Overlap] | None) -> None:
        if (old := self._overlap) is not None:
            try:
                if not old.is_closed:
                    old.close()
            finally:
                self.failure = self.failure or old.background.failure
        self._overlap = None if make is None else make()
        self.max_grad_norm = self.max_grad_norm

    @functools.cached_property
    def pool(self) -> Pool:
        """Made at first use, when the launcher has spoken and this rank's GPU is chosen."""
        share = cores.share()
        threads = self._thread_limit or share.threads
        cpus = share.cpus if threads <= len(share.cpus) else []
        return Pool(
            _core.Engine(threads, cpus, share.numa_node), share.numa_node, self.refused_formats
        )

    @property
    def engine(self) -> _core.Engine:
        return self.pool.engine

    def __reduce__(self) -> tuple[object, ...]:
        counters = {
            k: vars(self)[k]
            for k in ("grad_norm", "skipped_steps", "updated_elements", "int_steps")
        }
        return Runtime, (self.num_threads, self.max_grad_norm, self.grad_norm_group), counters

    def exclusive(self, state: States) -> AbstractContextManager[bool]:
        """Guards a use of the state against other threads, and refuses it in a forked child."""
        if self._pid != os.getpid():
            if any(state.values()):
                raise RuntimeError(
                    "hostadam: a forked child does not inherit the optimizer's state; fork before "
                    "the first step, or hand the child a copy.deepcopy() of state_dict()"
                )
            self._pid = os.getpid()
            self._lock = threading.RLock()
        return self._lock

    def synchronize(self) -> None:
        if (overlap := self.overlap) is not None:
            overlap.guard.settle()
            overlap.background.await_all()
        self._check_no_failure()

    def check_savable(self) -> None:
        self.synchronize()
        self.loans.check()
        if self.overlap is not None:
            self.overlap.check_none_early("the state was read between backward and step()")

    def _check_no_failure(self) -> None:
        # A failure still counts after another optimizer has closed this one's overlap.
        if self._overlap is not None:
            self.failure = self.failure or self._overlap.background.failure
        if self.failure is not None:
            raise RuntimeError(
                f"hostadam: weights and state no longer match, because {self.failure}; "
                "load a checkpoint of both to continue"
            )

    def step(
        self,
        groups: list[Group],
        state: States,
        multiplier: float,
        overflowed: bool,
        copy: Copy | None,
    ) -> None:
        start = time.perf_counter()
        with self.exclusive(state):
            overlap = self.overlap
            times = self.times = StepTimes()
            multiplier, copy = self.folded or (multiplier, copy)
            if overlap is not None and copy is not None:
                raise RuntimeError("hostadam cannot overlap under DeepSpeed; call overlap(None)")
            if overlap is not None and multiplier != 1.0:
                overlap.check_none_early("step() was given a gradient scale")
            step = self._begin(groups, state, copy)
            multiplier *= self._clip_factor(step, groups, multiplier)
            if overflowed or not math.isfinite(self.grad_norm or 0.0):
                times.total = time.perf_counter() - start
                self._skip(warn=not overflowed)
                return
            try:
                run = _stats.profiled("update", step.run)
                self.updated_elements += run(self.pool, multiplier, self.int_steps, copy, times)
            except _core.PartialStep as error:
                self.failure = str(error)
                raise
            except BaseException as error:
                if step.is_torn:
                    self.failure = f"the step failed with only some tensors updated: {error!r}"
                    if isinstance(error, Exception):
                        raise _core.PartialStep(self.failure) from error
                raise
            if overlap is not None:
                with torch.no_grad():
                    overlap.watch()
            times.total = time.perf_counter() - start
        for message in self.pool.engine.take_warnings():
            warnings.warn(f"hostadam: {message}", RuntimeWarning, stacklevel=1)

    def _begin(self, groups: list[Group], state: States, copy: Copy | None) -> ReadyStep | Step:
        if (overlap := self.overlap) is not None:
            with torch.no_grad():
                overlap.guard.settle()
                overlap.check_none_cleared()
        self._check_no_failure()
        if self.loans:
            with torch.no_grad():
                self.loans.settle(self.pool)
        return plan(groups, state, overlap, copy)

    def measure(self, groups: list[Group], state: States) -> float | None:
        """The norm that the next step will find; None without `max_grad_norm`."""
        if self.max_grad_norm is None:
            return None
        with self.exclusive(state):
            return self._norm(self._begin(groups, state, None), groups)

    @torch.no_grad()
    def _norm(self, step: ReadyStep | Step, groups: list[Group]) -> float:
        if self.overlap is not None:
            self.overlap.background.await_all()
        params = (param for group in groups for param in group["params"])
        return _clipping.global_norm(
            step.params, step.grads, params, self.grad_norm_group, self.engine
        )

    def _clip_factor(self, step: ReadyStep | Step, groups: list[Group], multiplier: float) -> float:
        self.grad_norm = None
        if self.max_grad_norm is None:
            return 1.0
        start = time.perf_counter()
        self.grad_norm = abs(multiplier) * _stats.profiled("grad_norm", self._norm)(step, groups)
        self.times.norm = time.perf_counter() - start
        return _clipping.clip_factor(self.grad_norm, self.max_grad_norm)

    def _skip(self, warn: bool) -> None:
        self.skipped_steps += 1
        if warn:
            warnings.warn(
                f"hostadam: skipped a step because the gradient norm is {self.grad_norm} "
                f"({self.skipped_steps} skipped so far)",
                RuntimeWarning,
                stacklevel=1,
            )

    def adopt(self, loaded: Loaded, groups: list[Group], state: States) -> None:
        """Replaces groups and state in place. The old state goes before new pages are touched."""
        freed = _stats.host_bytes(state, 0, 0)["total"]
        blocks = self.pool.reserve(loaded.placements, freed, alone=True)
        self.failure = "loading a state dict was interrupted"
        if self._overlap is not None:
            self._overlap.abandon_step()
        self.loans = Loans() if self.state_is_viewed else loaded.loans
        state.clear()
        state.update(loaded.state)
        for group, settings in zip(groups, loaded.groups, strict=True):
            group.clear()
            group.update(settings)
        self.pool.fill(loaded.placements, blocks)
        self.failure = None
        if self.loans.nbytes <= _loans.CHUNK_BYTES:
            # The load has succeeded. If memory is short, the next step will say so.
            with suppress(MemoryError):
                self.loans.settle(self.pool)

    def borrow_unpickled(self, state: States) -> None:
        """Has the next step move ordinary tensors into the pool."""
        for param, entry in state.items():
            for key in filter(entry.__contains__, _state.ARRAY_KEYS):
                if not is_pooled(value := entry[key]):
                    like = value if key == "moment_scales" else param
                    dtype = _shards.local_array(value).dtype
                    self.loans.borrow(entry, _state.Array(key, like, dtype), value)
