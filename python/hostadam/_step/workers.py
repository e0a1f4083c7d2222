"""The engine, the store and the queue that do an optimizer's work on the host."""

import atexit
import functools
import os
import weakref

from torch import Tensor

from hostadam import _core, _options
from hostadam._host import cores
from hostadam._state.store import Store
from hostadam._step.failure import FailureLatch
from hostadam._weights.guard import GUARD

_FEWEST_CORES_TO_SPARE_ONE = 4

atexit.register(_core.notify_exit)


class Workers:
    """The threads, the host memory and the background queue of one optimizer.

    Each is made at its first use, when the launcher has spoken and the GPU is chosen.
    """

    def __init__(self, num_threads: int | None, latch: FailureLatch) -> None:
        _core.Engine(1)  # A bad HOSTADAM_ISA shows now.
        variable = "HOSTADAM_NUM_THREADS"
        self._limit = num_threads or _options.thread_count(variable, os.getenv(variable) or None)
        self._latch = latch
        self.background: _core.Background | None = None

    @functools.cached_property
    def _engine_and_store(self) -> tuple[_core.Engine, Store]:
        share = cores.share()
        threads = self._limit or share.threads
        cpus = share.cpus if threads <= len(share.cpus) else cores.behind_openmps_binding()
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

    def start_the_background(self) -> _core.Background:
        if self.background is None:
            self.background = _core.Background(self.engine, Tensor, self._latch.set)
            weakref.finalize(self, GUARD.release, self.background).atexit = False
        return self.background

    def wait(self) -> None:
        """Returns when nothing of this optimizer's is left in the background."""
        if self.background is not None:
            try:
                self.background.await_all()
            finally:
                GUARD.rest_if_idle()
