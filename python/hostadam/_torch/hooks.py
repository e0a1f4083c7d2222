"""The hooks that torch runs around an optimizer's methods, for methods that are ours."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from hostadam._torch import private

_Method = TypeVar("_Method", bound=Callable[..., Any])
_StateDict = dict[str, Any]
_HOOKED_STEP = Optimizer.profile_hook_step(Optimizer.step).__code__


def runs_hooks(function: Any) -> bool:
    """Whether this is the wrapper in which torch puts the `step` of each class that it builds."""
    return getattr(function, "__code__", None) is _HOOKED_STEP


def saved_with_hooks(optimizer: Optimizer, save: Callable[[], _StateDict]) -> _StateDict:
    for pre_hook in optimizer._optimizer_state_dict_pre_hooks.values():
        pre_hook(optimizer)
    state_dict = save()
    for post_hook in optimizer._optimizer_state_dict_post_hooks.values():
        if (replacement := post_hook(optimizer, state_dict)) is not None:
            state_dict = replacement
    return state_dict


def load_with_hooks(optimizer: Optimizer, saved: Any, load: Callable[[_StateDict], None]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"state_dict must be a dict, but is a {type(saved).__name__}")
    state_dict = dict(saved)
    for pre_hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        if (replacement := pre_hook(optimizer, state_dict)) is not None:
            state_dict = replacement
    load(state_dict)
    for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        post_hook(optimizer)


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
