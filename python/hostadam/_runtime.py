"""What an optimizer has beside its groups and state."""

import atexit
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hostadam import _core, _options
from hostadam._host import cores
from hostadam._loans import Loans
from hostadam._pool import Pool
from hostadam._stats import StepTimes
from hostadam._step import Copy

atexit.register(_core.notify_exit)


class Runtime:
    """Kept in one object, because wrappers such as Lightning's run the optimizer's methods on
    themselves: an attribute set there would never reach the optimizer."""

    def __init__(
        self, num_threads: int | None, max_grad_norm: float | None, grad_norm_group: Any
    ) -> None:
        self.num_threads = _options.thread_limit(num_threads)
        self.max_grad_norm = _options.norm_limit(max_grad_norm)
        self.grad_norm_group = _options.norm_group(grad_norm_group)
        _core.Engine(1)  # A bad HOSTADAM_ISA shows now.
        self._thread_limit = self.num_threads or _options.thread_limit(
            os.environ.get("HOSTADAM_NUM_THREADS") or None, "HOSTADAM_NUM_THREADS"
        )
        self.times = StepTimes()
        self.loans = Loans()
        self.grad_norm: float | None = None
        self.skipped_steps = 0
        self.updated_elements = 0
        self.under_deepspeed = False
        # A gradient multiplier and a copy, for a step that DeepSpeed calls with no arguments.
        self.folded: tuple[float, Copy] | None = None
        self.failure: str | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()

    @functools.cached_property
    def pool(self) -> Pool:
        """Made at first use, when the launcher has spoken and this rank's GPU is chosen."""
        share = cores.share()
        threads = self._thread_limit or share.threads
        cpus = share.cpus if threads <= len(share.cpus) else []
        return Pool(_core.Engine(threads, cpus, share.numa_node), share.numa_node)

    @property
    def engine(self) -> _core.Engine:
        return self.pool.engine

    def __reduce__(self) -> tuple[object, ...]:
        counters = {k: vars(self)[k] for k in ("grad_norm", "skipped_steps", "updated_elements")}
        return Runtime, (self.num_threads, self.max_grad_norm, self.grad_norm_group), counters

    @contextmanager
    def exclusive(self, has_state: bool) -> Iterator[None]:
        """Guards a use of the state against other threads, and refuses it in a forked child."""
        if self._pid != os.getpid():
            if has_state:
                raise RuntimeError(
                    "hostadam: a forked child does not inherit the optimizer's state; fork before "
                    "the first step, or hand the child a copy.deepcopy() of state_dict()"
                )
            self._pid = os.getpid()
            self._lock = threading.RLock()
        with self._lock:
            yield

    def check_intact(self) -> None:
        if self.failure is not None:
            raise RuntimeError(
                f"hostadam: weights and state no longer match, because {self.failure}; "
                "load a checkpoint of both to continue"
            )
        self.loans.check()
