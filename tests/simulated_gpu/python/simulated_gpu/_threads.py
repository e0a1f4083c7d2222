"""Gives each Python thread a clock, and passes on what it has waited for wherever threads meet.

The GIL orders nothing here, and neither does a plain lock.
"""

import ctypes
import functools
import itertools
import queue
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from simulated_gpu import _control

# control.h describes these three.
_ANY_THREAD, _THIS_THREAD, _UNNAMED_THREADS = range(3)
_new_clocks = itertools.count(3)
# These calls keep the GIL, so that they do not change how the threads take turns.
_driver = ctypes.PyDLL(str(_control.DRIVER))
_driver.simulation_use_clock.argtypes = [ctypes.c_uint64]
_driver.simulation_merge_clock.argtypes = [ctypes.c_uint64] * 2
_driver.simulation_hand_over.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

# Each of these returns only once the engine has finished the work that it was asked about.
_WAITS_OF_THE_MODULE = ("await_tensors", "await_every_update", "await_everything")
_WAITS_OF_CLASSES = {
    "Background": ("await_gradient", "await_update", "await_all"),
    "Batch": ("run", "run_segments"),
}


def _clock_of(owner: Any) -> int:
    return vars(owner).setdefault("_simulated_clock", next(_new_clocks))


def _publish(owner: Any) -> None:
    _driver.simulation_merge_clock(_clock_of(owner), _THIS_THREAD)


def _inherit(owner: Any) -> None:
    _driver.simulation_merge_clock(_THIS_THREAD, _clock_of(owner))


def _inherit_from_the_engine(_: Any = None) -> None:
    _driver.simulation_merge_clock(_THIS_THREAD, _ANY_THREAD)


def _wrap(
    owner: Any,
    name: str,
    before: Callable[[Any], None] | None = None,
    after: Callable[[Any], None] | None = None,
    if_it_returns: bool | None = None,
) -> None:
    """Has `before` and `after` called with the first argument of each call of `owner.name`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first, result = args[0] if args else None, None
        if before is not None:
            before(first)
        try:
            result = original(*args, **kwargs)
        finally:
            if after is not None and if_it_returns in (None, result):
                after(first)
        return result

    setattr(owner, name, wrapper)


def _use_own_clock(thread: threading.Thread) -> None:
    _driver.simulation_use_clock(_clock_of(thread))


class SimpleQueue(queue.SimpleQueue):
    """A subclass whose methods can be wrapped. ThreadPoolExecutor passes its work through one."""


def follow_python() -> None:
    thread, condition = threading.Thread, threading.Condition
    _use_own_clock(threading.current_thread())
    _wrap(thread, "start", before=_publish)
    _wrap(thread, "_bootstrap_inner", before=_use_own_clock)
    _wrap(thread, "is_alive", after=_inherit, if_it_returns=False)
    _wrap(thread, "join", after=thread.is_alive)
    # Queue, Future, Event, Semaphore and Barrier are all made of conditions.
    _wrap(condition, "notify", before=_publish)
    _wrap(condition, "__enter__", after=_inherit)
    _wrap(condition, "wait", before=_publish, after=_inherit)
    _wrap(threading.Event, "is_set", after=lambda event: _inherit(event._cond), if_it_returns=True)
    for suffix in ("", "_nowait"):
        _wrap(SimpleQueue, f"put{suffix}", before=_publish)
        _wrap(SimpleQueue, f"get{suffix}", after=_inherit)
    queue.SimpleQueue = SimpleQueue


def follow_autograd(torch: ModuleType) -> None:
    """A backward runs on the devices' own threads, while its caller waits."""

    class Engine(type(torch.autograd.Variable._execution_engine)):
        """A subclass whose methods can be wrapped. All instances share one native engine."""

    _wrap(
        Engine,
        "run_backward",
        before=lambda _: _driver.simulation_merge_clock(_UNNAMED_THREADS, _THIS_THREAD),
        after=lambda _: _driver.simulation_merge_clock(_THIS_THREAD, _UNNAMED_THREADS),
    )
    torch.autograd.Variable._execution_engine = Engine()


def follow_hostadam(core: ModuleType) -> None:
    for name in _WAITS_OF_THE_MODULE:
        _wrap(core, name, after=_inherit_from_the_engine)
    for kind, names in _WAITS_OF_CLASSES.items():
        for name in names:
            _wrap(getattr(core, kind), name, after=_inherit_from_the_engine)
    _wrap(core, "is_any_updating", after=_inherit_from_the_engine, if_it_returns=False)


def follow_pending_tensors(pending: ModuleType) -> None:
    """A tensor's class tells every thread whether it must wait, so its release counts for all."""

    def hand_over(tensor: Any) -> None:
        _inherit_from_the_engine()
        if type(tensor) in pending._originals and tensor.is_cuda:
            storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
            _driver.simulation_hand_over(storage.data_ptr(), storage.nbytes())

    _wrap(pending, "_release", before=hand_over)
