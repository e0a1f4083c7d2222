"""The ways to replace a function, for the patch table to use."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]
Undo = Callable[[], object]


def assign(owner: Any, name: str, value: Any) -> Undo:
    """Sets an attribute, and returns how to put back what was there."""
    was_own, original = name in vars(owner), vars(owner).get(name, getattr(owner, name, None))
    setattr(owner, name, value)
    # A method or another attribute of the class must not be left behind on the instance.
    if not was_own and name in vars(owner):
        return functools.partial(delattr, owner, name)
    return functools.partial(setattr, owner, name, original)


def around(owner: Any, name: str, wrapper: Function) -> Undo:
    """Replaces `owner.name` with `wrapper`, which gets the original as its first argument."""
    original, is_active = getattr(owner, name), True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    restore = assign(owner, name, ours := staticmethod(replacement) if is_static else replacement)

    def undo() -> None:
        # Another library may have imported or wrapped the replacement, which then only passes on.
        nonlocal is_active
        is_active = False
        if vars(owner).get(name) is ours:
            restore()

    return undo


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute another value for the length of the block."""
    undo = assign(owner, name, value)
    try:
        yield
    finally:
        undo()


def wrapped(owner: Any, name: str, wrapper: Function) -> contextlib.AbstractContextManager[None]:
    """Like `around`, but only for the length of the block, and only on the calling thread."""
    original, thread = getattr(owner, name), threading.get_ident()

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return replaced(owner, name, replacement)
