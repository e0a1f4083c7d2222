"""Sends gradients to the host again that a loop over the parameters has brought to the device.

`p.grad = p.grad / n` is no call that a hook could see. But such a loop goes on to the next
parameter, and each slow use of a gradient first looks at the few that came before it.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable

from hostadam._torch import watching

# It returns false if it should be tried again, because someone still holds the gradient.
Return = weakref.WeakMethod[Callable[[], bool]]

_latest: deque[Return] = deque(maxlen=4)
_thread: int | None = None


def follow_this_thread() -> None:
    """Only the thread that trains may change `.grad`, since it is not in a backward meanwhile."""
    global _thread
    if not watching.is_within_backward():
        _thread = threading.get_ident()


def is_the_training_thread() -> bool:
    return threading.get_ident() == _thread


def _may_act() -> bool:
    return is_the_training_thread() and not watching.is_within_backward()


def note(stray: Return) -> None:
    if _may_act() and stray not in _latest:
        _latest.append(stray)


def send_back() -> None:
    for _ in range(len(_latest) if _may_act() else 0):
        if (send := (stray := _latest.popleft())()) is not None and not send():
            _latest.append(stray)
