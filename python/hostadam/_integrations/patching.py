"""What the integrations share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from hostadam._optimizer import Adam

Function = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Function], Function]:
    """Replaces `owner.name` with the decorated function, which gets the original as its first
    argument. A version of the framework that has no such name is left alone."""

    def decorate(wrapper: Function) -> Function:
        if (original := getattr(owner, name, None)) is not None:

            @functools.wraps(original)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            setattr(owner, name, replacement)
        return wrapper

    return decorate


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute another value for the length of the block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def wrapped(owner: Any, name: str, wrapper: Function) -> contextlib.AbstractContextManager[None]:
    """`around` for a function of a module, and only for the length of the block."""
    if (original := getattr(owner, name, None)) is None:
        return contextlib.nullcontext()
    return replaced(owner, name, functools.partial(wrapper, original))


def ours(optimizer: Any) -> Adam | None:
    """The hostadam optimizer that `optimizer` is, or that Accelerate's wrapper holds."""
    for candidate in (optimizer, getattr(optimizer, "optimizer", None)):
        if isinstance(candidate, Adam):
            return candidate
    return None
