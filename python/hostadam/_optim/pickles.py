"""What a whole pickled optimizer holds beside torch's parts.

Such a pickle is a checkpoint. It names its classes by the modules that they had at the time.
"""

import dataclasses
import functools
import multiprocessing.context
import sys
import weakref
from types import ModuleType
from typing import Any

from hostadam._config import OPTIONS, Config
from hostadam._options import Group
from hostadam._state import loading
from hostadam._state.profile import Profile
from hostadam._state.schema import States
from hostadam._step.runner import COUNTERS, Runner
from hostadam._torch import norm_groups

_kept: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def keep_until_spawned(exported: Any) -> None:
    """A process that is being spawned gets each tensor as a file descriptor, which the tensor's
    storage closes when it is freed."""
    if (launch := multiprocessing.context.get_spawning_popen()) is not None:
        _kept.setdefault(launch, []).append(exported)


def settings_of(runner: Runner, gpu_state: list[int] | None) -> dict[str, Any]:
    """Returns built-in values only."""
    return {
        **{name: getattr(runner.config, name) for name in OPTIONS},
        **{name: getattr(runner, name) for name in COUNTERS},
        "grad_norm_group": norm_groups.described(runner.config.grad_norm_group),
        "profile": runner.profile._asdict(),
        "gpu_state": gpu_state,
    }


def runner_for(settings: dict[str, Any], groups: list[Group], state: States) -> Runner:
    """Also moves the unpickled state into the store. An option that is newer has its default."""
    options = {name: value for name, value in settings.items() if name in OPTIONS}
    # Before release 0.3, the gradients followed overlap unless they had a setting of their own.
    if options.get("offload_gradients") is None:
        options["offload_gradients"] = options.get("overlap", False)
    runner = Runner(dataclasses.replace(Config(), **options))
    runner.restore_counters(settings)
    runner.residence.set_profile(Profile(**settings["profile"]), [])
    if state:
        saved = loading.as_checkpoint(groups, state, settings.get("gpu_state"))
        moved: dict[Any, Any] = {}
        with loading.private_dicts():
            runner.residence.reserve(saved, {}, adopts=True).finish(moved)
        state.update(moved)
    return runner


class _OldRuntime:
    """The stand-in for release 0.1's `hostadam._runtime.Runtime`, which takes its attributes."""

    def __init__(self, num_threads: Any, max_grad_norm: Any, grad_norm_group: Any) -> None:
        self.num_threads = num_threads
        self.max_grad_norm = max_grad_norm
        self.grad_norm_group = grad_norm_group


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the argument of `__setstate__` in today's form."""
    state = dict(state)
    if "_runtime" in state:
        settings = dict(vars(state.pop("_runtime")))
        state["hostadam_settings"] = {**settings, "profile": {"int_steps": settings["int_steps"]}}
    return state


@functools.cache
def _combined(ours: type, users: type) -> type:
    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return of_a_combined_class, (ours, users), self.__getstate__()

    namespace = {"__module__": users.__module__, "__reduce_ex__": reduce}
    return type(users.__name__, (ours, users), namespace)


def of_a_combined_class(ours: type, users: type) -> Any:
    """Release 0.2 pickled a user's taken-over subclass as a class with both of these bases."""
    return object.__new__(_combined(ours, users))


def register_old_modules(adam: ModuleType, deepspeed_classes: ModuleType) -> None:
    runtime = ModuleType("hostadam._runtime")
    vars(runtime)["Runtime"] = _OldRuntime
    sys.modules["hostadam._runtime"] = runtime
    sys.modules["hostadam._optimizer"] = adam
    sys.modules["hostadam._stock"] = deepspeed_classes
