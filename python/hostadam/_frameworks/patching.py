"""Ways to replace a function: for good on one object, or for the length of a block.

A replacement that lasts for the whole process belongs in the patch table.
"""

import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]

_log = logging.getLogger("hostadam")


def around(owner: Any, name: str) -> Callable[[Function], Function]:
    """Replaces `owner.name` with the decorated function, which gets the original as its first
    argument. A release that has no such name is left alone."""

    def decorate(wrapper: Function) -> Function:
        if (original := getattr(owner, name, None)) is not None:

            @functools.wraps(original)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
            setattr(owner, name, staticmethod(replacement) if is_static else replacement)
        return wrapper

    return decorate


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute another value for the length of the block."""
    original = getattr(owner, name)
    # A method or another attribute of the class must not be left behind on the instance.
    is_inherited = name not in getattr(owner, "__dict__", (name,))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited and name in vars(owner):
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def wrapped(owner: Any, name: str, wrapper: Function) -> contextlib.AbstractContextManager[None]:
    """Like `around`, but only for the length of the block, and only on the calling thread."""
    if (original := getattr(owner, name, None)) is None:
        _log.warning("hostadam: this release has no %s.%s to wrap", owner.__name__, name)
        return contextlib.nullcontext()
    thread = threading.get_ident()

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return replaced(owner, name, replacement)
