"""Hyperparameters: from what users write in a parameter group to what the kernel takes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from hostadam import _core

Group = dict[str, Any]

STATE_DTYPES = tuple(_core.StateDType.__members__)

_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16"}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_FLAGS = ("amsgrad", "maximize", "decoupled_weight_decay", "bias_correction")
_REFUSED = {
    "capturable": "the update runs on the host, outside any CUDA graph",
    "differentiable": "autograd cannot see inside the update",
}


def number(name: str, value: Any) -> float:
    """Accepts a string too, since YAML reads `1e-4` as one."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, but has shape {list(value.shape)}")
        value = value.item()
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be a number, but is {value!r}") from None


def flag(name: str, value: Any) -> bool:
    """Reads the string "false" as false, which `bool` would not."""
    if value is None or isinstance(value, int):
        return bool(value)
    # Going by the text also suits NumPy's and torch's booleans.
    text = str(value).lower().removeprefix("tensor(").removesuffix(")").strip()
    if text not in _BOOLEANS:
        raise ValueError(f"{name} must be true or false, but is {value!r}")
    return _BOOLEANS[text]


def _in_range(name: str, label: str, value: Any, below: float = math.inf) -> float | Tensor:
    parsed = number(name, value)
    if not 0.0 <= parsed < below:
        raise ValueError(f"Invalid {label}: {value} (must be at least 0 and below {below:g})")
    # Schedulers write into a tensor in place, so it stays the same object.
    return value if isinstance(value, Tensor) else parsed


def _pair(betas: Any) -> tuple[Any, Any]:
    try:
        first, second = [] if isinstance(betas, str | Mapping) else betas
    except (TypeError, ValueError):
        raise ValueError(f"betas must be a pair of numbers, but is {betas!r}") from None
    return first, second


def seed(value: Any) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and int(text) < 2**64):
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, but is {value!r}")
    return int(text)


def state_dtype(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in STATE_DTYPES:
        raise ValueError(f"state_dtype must be float32, bfloat16 or int8, but is {value!r}")
    return name


def state_dtype_of(group: Mapping[str, Any]) -> str:
    return state_dtype(group["state_dtype"]) if "state_dtype" in group else "float32"


# Groups have these keys only where the user gave them, so that by default they are exactly torch's.
_OPTIONAL: dict[str, Callable[[Any], Any]] = {"state_dtype": state_dtype, "seed": seed}


def normalized(group: Group) -> Group:
    """Returns a checked copy of `group` in which numbers are numbers and flags are booleans."""
    for name, reason in _REFUSED.items():
        if flag(name, group.get(name)):
            raise ValueError(f"hostadam does not support {name}=True: {reason}")
    return {
        **group,
        **{name: flag(name, group[name]) for name in (*_FLAGS, *_REFUSED) if name in group},
        **{name: read(group[name]) for name, read in _OPTIONAL.items() if name in group},
        "lr": _in_range("lr", "learning rate", group["lr"]),
        "eps": _in_range("eps", "epsilon value", group["eps"]),
        "weight_decay": _in_range("weight_decay", "weight_decay value", group["weight_decay"]),
        "betas": tuple(
            _in_range(f"betas[{i}]", f"beta parameter at index {i}", beta, below=1.0)
            for i, beta in enumerate(_pair(group["betas"]))
        ),
    }


def kernel_options(group: Group, group_index: int) -> _core.Options:
    """Reads the group as it is now: schedulers rewrite it between steps."""
    try:
        beta1, beta2 = _pair(group["betas"])
        options = _core.Options(
            number("lr", group["lr"]),
            number("betas[0]", beta1),
            number("betas[1]", beta2),
            number("eps", group["eps"]),
            number("weight_decay", group["weight_decay"]),
            flag("decoupled_weight_decay", group["decoupled_weight_decay"]),
            flag("maximize", group["maximize"]),
            flag("bias_correction", group.get("bias_correction", True)),
            seed(group.get("seed", 0)),
        )
        options.validate()
    except ValueError as error:
        raise ValueError(f"parameter group {group_index}: {error}") from None
    return options


def positive_integer(value: Any, name: str, below: int = 2**31) -> int | None:
    if value is None:
        return None
    count = number(name, value)
    if not (count.is_integer() and 1 <= count < below):
        raise ValueError(f"{name} must be a positive integer, but is {value!r}")
    return int(count)


def norm_limit(value: Any) -> float | None:
    if value is None:
        return None
    limit = number("max_grad_norm", value)
    if not limit > 0.0:
        raise ValueError(f"max_grad_norm must be positive, or None for no clipping, not {value!r}")
    return limit
