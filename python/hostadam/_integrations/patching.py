"""What the integrations share."""

import functools
from collections.abc import Callable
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


def ours(optimizer: Any) -> Adam | None:
    """The hostadam optimizer that `optimizer` is, or that Accelerate's wrapper holds."""
    for candidate in (optimizer, getattr(optimizer, "optimizer", None)):
        if isinstance(candidate, Adam):
            return candidate
    return None
