"""Which of other libraries' Adams hostadam can work for, and how each reads its groups."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core
from hostadam._features import Feature
from hostadam._frameworks import switch, taken_over
from hostadam._frameworks.taken_over import class_name as class_name
from hostadam._frameworks.taken_over import layers_of, package_of
from hostadam._optim import attach
from hostadam._options import Group
from hostadam._state.schema import TORCH_KEYS, State
from hostadam._torch import private

# Pickles of release 0.2 call this function by this name.
_unpickled = attach.of_a_combined_class
# Of the settings that bitsandbytes keeps for single parameters, these only say how state is stored.
_STORAGE_SETTINGS = {"optim_bits", "min_8bit_size", "block_wise"}
# Each of these changes bitsandbytes' update unless it has this value.
_PLAIN_UPDATE = {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100}


def _params(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _bitsandbytes_overrides(optimizer: Any) -> list[tuple[int, dict[str, Any]]]:
    """Returns what its GlobalOptimManager sets for single parameters of it, with their ids."""
    manager = optimizer.mng
    by_module = [(id(getattr(m, name)), c) for m, name, c in manager.module_weight_config_triple]
    overrides = [*manager.pid2config.items(), *by_module]
    ids = set(map(id, _params(optimizer))) if overrides else set()
    return [(param_id, config) for param_id, config in overrides if param_id in ids]


def _bitsandbytes_unquantized(optimizer: Any) -> set[int] | None:
    """Trainer asks for 32 bits for the embeddings."""
    if optimizer.args.optim_bits != 8:
        return None
    overrides = _bitsandbytes_overrides(optimizer)
    found = {param_id for param_id, config in overrides if config.get("optim_bits", 8) != 8}
    if (fewest := optimizer.args.min_8bit_size) > _core.FEWEST_INT8_ELEMENTS:
        found.update(id(param) for param in _params(optimizer) if param.numel() < fewest)
    return found


def _torchaos_unquantized(optimizer: Any) -> set[int] | None:
    if math.isinf(block := optimizer.block_size):
        return None
    sizes = ((p, p.numel()) for p in _params(optimizer) if not torch.nn.parameter.is_lazy(p))
    return {id(p) for p, size in sizes if size % block and size >= _core.FEWEST_INT8_ELEMENTS}


def _bitsandbytes_obstacle(optimizer: Any) -> str | None:
    if optimizer.optimizer_name != "adam":
        return f"its update rule is {optimizer.optimizer_name}"
    for name, plain in _PLAIN_UPDATE.items():
        if (value := getattr(optimizer.args, name, plain)) != plain:
            return f"{name}={value} changes its update"
    for _, config in _bitsandbytes_overrides(optimizer):
        if names := config.keys() - _STORAGE_SETTINGS:
            return f"GlobalOptimManager overrides {min(names)} for some of its parameters"
    return None


def _apex_obstacle(optimizer: Any) -> str | None:
    return "it is capturable" if getattr(optimizer, "capturable", False) else None


def _torchs_flags(_: Any, group: Group) -> Group:
    return {key: bool(group.get(key)) for key in ("amsgrad", "maximize", "decoupled_weight_decay")}


def _bitsandbytes_flags(_: Any, group: Group) -> Group:
    """All of its Adams decay in the decoupled way, whatever their names."""
    return {"decoupled_weight_decay": True}


def _torchaos_flags(optimizer: Any, group: Group) -> Group:
    return {"amsgrad": bool(group["amsgrad"]), "decoupled_weight_decay": bool(optimizer.is_adamw)}


def _apexs_flags(optimizer: Any, group: Group) -> Group:
    corrects, decouples = bool(group["bias_correction"]), bool(optimizer.adam_w_mode)
    return {"bias_correction": corrects, "decoupled_weight_decay": decouples}


def _moved(state: State, param: Tensor, dtype: torch.dtype) -> State:
    arrays = {key: state[key] for key in TORCH_KEYS if key in state}
    return {**state, **{k: v.to(param.device, dtype, copy=True) for k, v in arrays.items()}}


def _torchs_state(param: Tensor, group: Group, state: State) -> State:
    device = param.device if group.get("fused") or group.get("capturable") else "cpu"
    step = torch.tensor(float(state["step"]), dtype=torch.float32, device=device)
    return {**_moved(state, param, param.dtype), "step": step}


def _bitsandbytes_state(param: Tensor, _: Group, state: State) -> State:
    state = _moved(state, param, torch.float32)
    first, second = (state.pop(key).contiguous() for key in ("exp_avg", "exp_avg_sq"))
    return {**state, "step": int(state["step"]), "state1": first, "state2": second}


def _apexs_state(param: Tensor, group: Group, state: State) -> State:
    """apex counts the steps of a whole group."""
    group["step"] = int(state.pop("step"))
    return _moved(state, param, torch.float32)


class Family(NamedTuple):
    """A library's Adam, together with the subclasses that only choose its settings."""

    module: str
    name: str
    flags: Callable[[Any, Group], Group]
    own_state: Callable[[Tensor, Group, State], State]
    obstacle: Callable[[Any], str | None] = lambda _: None
    unquantized: Callable[[Any], set[int] | None] = lambda _: None

    def includes(self, kind: type) -> bool:
        return any((base.__module__, base.__name__) == self[:2] for base in kind.__mro__)

    def has_made(self, function: Any) -> bool:
        """Whether a method is the library's own, inside no wrappers but torch's and ours."""
        known = "torch", "hostadam", self.module.partition(".")[0]
        return all(package_of(layer) in known for layer in layers_of(function))

    def is_users(self, kind: type) -> bool:
        """Whether `kind` was defined outside the family's library."""
        return kind.__module__.partition(".")[0] != self.module.partition(".")[0]

    def differs(self, optimizer: Any) -> str | None:
        """Names a setting under which our update is not the optimizer's. It may be made later."""
        for name in ("capturable", "differentiable"):
            if any(group.get(name) for group in optimizer.param_groups):
                return f"it is {name}"
        return self.obstacle(optimizer)


FAMILIES = (
    Family("torch.optim.adam", "Adam", _torchs_flags, _torchs_state),
    Family(
        "bitsandbytes.optim.optimizer",
        "Optimizer2State",
        _bitsandbytes_flags,
        _bitsandbytes_state,
        _bitsandbytes_obstacle,
        _bitsandbytes_unquantized,
    ),
    Family(
        "torchao.optim.adam",
        "_AdamBase",
        _torchaos_flags,
        _torchs_state,
        unquantized=_torchaos_unquantized,
    ),
    Family("apex.optimizers.fused_adam", "FusedAdam", _apexs_flags, _apexs_state, _apex_obstacle),
)
# These are adopted only as part of a DeepSpeed engine.
_DEEPSPEED_FAMILIES = (
    Family("deepspeed.ops.adam.cpu_adam", "DeepSpeedCPUAdam", _apexs_flags, _apexs_state),
    Family("deepspeed.ops.adam.fused_adam", "FusedAdam", _apexs_flags, _apexs_state),
)


def family_of(kind: type) -> Family | None:
    return next((f for f in (*FAMILIES, *_DEEPSPEED_FAMILIES) if f.includes(kind)), None)


def _overridden(kind: Any, family: Family) -> str | None:
    """A subclass may add what it likes, as long as it replaces nothing but the constructor."""
    library_class = next(base for base in kind.__mro__ if not family.is_users(base))
    free = {"__init__", "__repr__", *taken_over.SHOWN}
    for name in sorted(set(dir(library_class)) - free):
        for base in kind.__mro__[: kind.__mro__.index(library_class)]:
            own = vars(base).get(name)
            is_behaviour = callable(own) or isinstance(own, property | classmethod)
            if is_behaviour and not family.has_made(own):
                return f"it has its own {name}()"
    return None if family.has_made(kind.step) else "its step() is patched"


def obstacle(optimizer: Any) -> str | None:
    """Says why hostadam cannot do this optimizer's work, in words that follow "because"."""
    family = family_of(type(optimizer))
    if family is None:
        return "it is not an Adam or AdamW of torch, bitsandbytes, torchao or apex"
    if family in _DEEPSPEED_FAMILIES and type(optimizer).__module__ != family.module:
        return f"it is a subclass of {family.name}"
    if not family.has_made(vars(optimizer).get("step")):
        return "its step() is patched"
    return family.differs(optimizer) or _overridden(type(optimizer), family)


def adopt(optimizer: Any, **options: Any) -> attach.Inner:
    """Puts one of ours to work inside an optimizer that has no obstacle."""
    family = family_of(type(optimizer))
    assert family is not None
    # torch's Adam alone lets a checkpoint decide how it decays.
    keeps_decay_mode = family is not FAMILIES[0] or isinstance(optimizer, torch.optim.AdamW)
    dialect = attach.Dialect(
        family.flags, family.own_state, family.differs, keeps_decay_mode, family.unquantized
    )
    inner = attach.Inner(optimizer, dialect, options, taken_over.give_back_if_replaced)
    switch.require(Feature.TAKEN_OVER)
    taken_over.wrap_the_classes_of(optimizer)
    inner.move_in()
    if "step" in vars(optimizer):
        # This is a scheduler's wrapper, which would go on calling the function that it has found.
        @functools.wraps(type(optimizer).step)
        def step(*args: Any, **kwargs: Any) -> Any:
            private.note_step_for_schedulers(optimizer)
            return type(optimizer).step(optimizer, *args, **kwargs)

        vars(step).update({**vars(optimizer.step), **vars(step)})
        vars(optimizer)["step"] = step
    return inner
