"""Which of hostadam's classes takes the place of another library's Adam, or why none can."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from hostadam import _features
from hostadam._features import Feature
from hostadam._optim import attach
from hostadam._optim.adam import Adam, AdamW
from hostadam._optim.deepspeed_classes import DeepSpeedCPUAdam, FusedAdam

# Of the settings that bitsandbytes keeps for single parameters, these only say how state is stored.
_STORAGE_SETTINGS = {"optim_bits", "min_8bit_size", "block_wise"}
# Each of these changes bitsandbytes' update unless it has this value.
_PLAIN_UPDATE = {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100}
# torch replaces the `step` of each class that it builds with a wrapper that has this code.
_HOOKED_STEP = Optimizer.profile_hook_step(Optimizer.step).__code__


def overridden_in_bitsandbytes(optimizer: Any) -> str | None:
    """Names a hyperparameter that its GlobalOptimManager sets for one of these parameters."""
    manager = optimizer.mng
    ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
    by_module = [(id(getattr(m, name)), c) for m, name, c in manager.module_weight_config_triple]
    for param_id, config in (*manager.pid2config.items(), *by_module):
        if param_id in ids and (names := config.keys() - _STORAGE_SETTINGS):
            return f"GlobalOptimManager overrides {min(names)} for some of its parameters"
    return None


def _bitsandbytes_obstacle(optimizer: Any) -> str | None:
    if Feature.BITSANDBYTES in _features.unavailable:
        return "hostadam cannot watch this release's GlobalOptimManager"
    if optimizer.optimizer_name != "adam":
        return f"its update rule is {optimizer.optimizer_name}"
    for name, plain in _PLAIN_UPDATE.items():
        if (value := getattr(optimizer.args, name, plain)) != plain:
            return f"{name}={value} changes its update"
    return overridden_in_bitsandbytes(optimizer)


def _apex_obstacle(optimizer: Any) -> str | None:
    return "it is capturable" if getattr(optimizer, "capturable", False) else None


class Family(NamedTuple):
    """A library's Adam, together with the subclasses that only choose its settings."""

    module: str
    name: str
    counterpart: Callable[[Any], type[Adam]]
    obstacle: Callable[[Any], str | None] = lambda _: None

    def includes(self, kind: type) -> bool:
        return any((base.__module__, base.__name__) == self[:2] for base in kind.__mro__)

    def is_users(self, kind: type) -> bool:
        """Whether `kind` was defined outside the family's library."""
        return kind.__module__.partition(".")[0] != self.module.partition(".")[0]


FAMILIES = (
    Family(
        "torch.optim.adam", "Adam", lambda o: AdamW if isinstance(o, torch.optim.AdamW) else Adam
    ),
    # All of bitsandbytes' Adams decay in the decoupled way, whatever their names.
    Family(
        "bitsandbytes.optim.optimizer", "Optimizer2State", lambda _: AdamW, _bitsandbytes_obstacle
    ),
    Family("torchao.optim.adam", "_AdamBase", lambda o: AdamW if o.is_adamw else Adam),
    Family("apex.optimizers.fused_adam", "FusedAdam", lambda _: FusedAdam, _apex_obstacle),
)
# These are adopted only as part of a DeepSpeed engine.
_DEEPSPEED_FAMILIES = (
    Family("deepspeed.ops.adam.cpu_adam", "DeepSpeedCPUAdam", lambda _: DeepSpeedCPUAdam),
    Family("deepspeed.ops.adam.fused_adam", "FusedAdam", lambda _: FusedAdam),
)


def class_name(optimizer: Any) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def family_of(kind: type) -> Family | None:
    return next((f for f in (*FAMILIES, *_DEEPSPEED_FAMILIES) if f.includes(kind)), None)


def _without_hooks(function: Any) -> Any:
    is_hooked = getattr(function, "__code__", None) is _HOOKED_STEP
    return function.__wrapped__ if is_hooked else function


def _overridden_by_subclass(kind: type, family: Family, counterpart: type[Adam]) -> str | None:
    """A subclass may add what it likes, as long as it replaces nothing but the constructor."""
    library_class = next(base for base in kind.__mro__ if not family.is_users(base))
    for name in sorted({*dir(library_class), *dir(counterpart)} - {"__init__", "__repr__"}):
        for base in kind.__mro__[: kind.__mro__.index(library_class)]:
            own = _without_hooks(vars(base).get(name))
            is_behaviour = callable(own) or isinstance(own, property | classmethod)
            if is_behaviour and own is not _without_hooks(getattr(library_class, name, None)):
                return f"it has its own {name}()"
    return None


def obstacle(optimizer: Any) -> str | None:
    """Says why hostadam cannot do this optimizer's work, in words that follow "because"."""
    family = family_of(type(optimizer))
    if family is None:
        return "it is not an Adam or AdamW of torch, bitsandbytes, torchao or apex"
    if family in _DEEPSPEED_FAMILIES and type(optimizer).__module__ != family.module:
        return f"it is a subclass of {family.name}"
    for name in ("capturable", "differentiable"):
        if any(group.get(name) for group in optimizer.param_groups):
            return f"it is {name}"
    return family.obstacle(optimizer) or _overridden_by_subclass(
        type(optimizer), family, family.counterpart(optimizer)
    )


def can_adopt(optimizer: Any) -> bool:
    return not isinstance(optimizer, Adam) and obstacle(optimizer) is None


@functools.cache
def _combined(counterpart: Any, subclass: Any) -> type[Adam]:
    """Returns a class that steps as ours, and keeps what the user's subclass has added."""

    def reduce(self: Adam, _: int) -> tuple[Any, ...]:
        # pickle could not find this class by its name.
        return _unpickled, (counterpart, subclass), self.__getstate__()

    namespace = {"__module__": subclass.__module__, "__reduce_ex__": reduce}
    return type(subclass.__name__, (counterpart, subclass), namespace)


def _unpickled(counterpart: Any, subclass: Any) -> Adam:
    return object.__new__(_combined(counterpart, subclass))


def adopt(optimizer: Any, **options: Any) -> None:
    """Converts an optimizer in place. It must have no obstacle."""
    kind: Any = type(optimizer)
    family = family_of(kind)
    assert family is not None
    counterpart: Any = family.counterpart(optimizer)
    is_users = family.is_users(kind)
    attach.adopt(optimizer, _combined(counterpart, kind) if is_users else counterpart, **options)
