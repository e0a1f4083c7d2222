"""torch's step hooks and its profiler span, which cost time only when they are in use."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from hostadam._torch import private

_Method = TypeVar("_Method", bound=Callable[..., Any])


def hooked_on_demand(step: _Method) -> _Method:
    """Decorates `step`. torch's own wrapper costs as much as a small step, even when idle."""
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or private.is_profiling()
        )
        return (hooked if is_watched else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return choose  # type: ignore[return-value]
