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

_this_thread = threading.local()


def follow_this_thread() -> None:
    """Only a thread that trains may change `.grad`, since it is not in a backward meanwhile."""
    if not hasattr(_this_thread, "latest") and not watching.is_within_backward():
        vars(_this_thread)["latest"] = deque(maxlen=4)


def _latest() -> deque[Return]:
    may_act = hasattr(_this_thread, "latest") and not watching.is_within_backward()
    return _this_thread.latest if may_act else deque()


def note(stray: Return) -> None:
    if stray not in (latest := _latest()):
        latest.append(stray)


def send_back() -> None:
    latest = _latest()
    for _ in range(len(latest)):
        if (send := (stray := latest.popleft())()) is not None and not send():
            latest.append(stray)
