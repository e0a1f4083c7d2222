"""Lets a tensor make its users wait, on any thread, while an update of it is pending.

For that time the tensor belongs to a subclass of its own class, which sees every torch call that
gets it. The first call that needs its values waits, and gives the tensor its class back.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from hostadam import _core
from hostadam._gradients.offloaded_gradient import OffloadedGradient
from hostadam._torch import stalls, watching

_set_class: Callable[[Any, type], None] = vars(object)["__class__"].__set__
# This has the class that each watching subclass was made from.
_originals: dict[type, type] = {}
# These are the tensors, by their ids, whose latest update is in each queue.
_watched: dict[_core.Background, dict[int, Tensor]] = {}
# Clearing a gradient must free it, and reading `.grad` while another thread clears it can crash.
_gradients: dict[_core.Background, dict[int, weakref.ref[Tensor]]] = {}
# No step may come between a thread's wait for a tensor and its release of that tensor.
_lock = threading.RLock()
_stepping_thread: int | None = None


def wait_for_updates_of(args: Any, kwargs: Any = None) -> None:
    """Waits for the update of whatever shares memory with a tensor in these nested containers."""
    for tensor in _core.await_tensors(args, kwargs) or ():
        if isinstance(tensor, OffloadedGradient):
            continue
        if (parts := watching.tensors_within(tensor)) is None:
            _core.await_every_update()
        else:
            wait_for_updates_of(parts)


def _watched_among(value: Any) -> Iterator[Tensor]:
    if type(value) in _originals:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _watched_among(item)
    elif isinstance(value, slice):
        yield from _watched_among((value.start, value.stop, value.step))


def _release(tensor: Any) -> None:
    if (kind := _originals.get(type(tensor))) is not None:
        _set_class(tensor, kind)
        for gradients in list(_gradients.values()):
            gradients.pop(id(tensor), None)


@stalls.timed(stalls.UPDATE)
def settle(args: Any, kwargs: Any = None) -> None:
    """Waits for the tensors in these nested containers, and gives them their classes back."""
    with _lock, watching.no_torch_functions():
        wait_for_updates_of(args, kwargs)
        for tensor in _watched_among((args, kwargs)):
            _release(tensor)
        release_if_idle()


def release_if_idle() -> None:
    """Gives their classes back to the tensors of each queue that has finished its update."""
    if _watched:
        with _lock, watching.no_torch_functions():
            for queue in [queue for queue in list(_watched) if not queue.is_updating]:
                gradients = [reference() for reference in _gradients.pop(queue, {}).values()]
                for tensor in (*_watched.pop(queue, {}).values(), *gradients):
                    _release(tensor)


def _intercept(func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    # vmap asks for a shape and then takes the tensor natively, which only the guard's mode sees.
    needs_no_wait = func in watching.READS_NO_VALUE and threading.get_ident() == _stepping_thread
    if needs_no_wait and not watching.has_own_torch_function(args[0].__class__):
        with watching.no_torch_functions():
            return func(*args, **kwargs or {})
    settle(args, kwargs)
    return func(*args, **kwargs or {})


def _settled_first(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any) -> Any:
        settle(self)
        return getattr(self, name)(*args)

    return method


def _change_class(tensor: Tensor, kind: type) -> None:
    settle(tensor)
    _set_class(tensor, kind)


@functools.cache
def _watching_subclass(kind: type) -> type:
    """Only `type(tensor)` tells it from `kind`, and calling it makes a `kind`."""
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": property(lambda _: kind, _change_class),
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "__torch_function__": classmethod(lambda _, *args, **kwargs: _intercept(*args, **kwargs)),
        # These use the tensor's class, or hand its memory on, and are no torch calls.
        **{name: _settled_first(name) for name in ("__reduce_ex__", "__deepcopy__", "_use_count")},
        "as_subclass": _settled_first("as_subclass"),
    }
    subclass: type = type(kind)(kind.__name__, (kind,), namespace)
    _originals[subclass] = kind
    return subclass


def watch(queue: _core.Background, tensors: Iterable[Tensor]) -> None:
    """Has these tensors, and their gradients on their devices, wait for the queue's update."""
    global _stepping_thread
    _stepping_thread = threading.get_ident()
    with _lock, watching.no_torch_functions():
        by_id = {id(tensor): tensor for tensor in tensors}
        for others in list(_watched.values()):
            for key in others.keys() & by_id.keys():
                del others[key]
        _watched.setdefault(queue, {}).update(by_id)
        for tensor in by_id.values():
            if type(tensor) not in _originals:
                _set_class(tensor, _watching_subclass(type(tensor)))
            if tensor.is_leaf and type(grad := tensor.grad) is Tensor:
                _gradients.setdefault(queue, {})[id(grad)] = weakref.ref(grad)
                _set_class(grad, _watching_subclass(Tensor))


def _renew_the_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_the_lock)
