"""Hyperparameters: from what users write in a parameter group to what the kernel takes."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, NamedTuple

from torch import Tensor

from hostadam import _core

Group = dict[str, Any]
Auto = Literal["auto"]

AUTO: Final = "auto"
STATE_DTYPES = tuple(_core.StateDType.__members__)
WEIGHT_BITS = (32, 24, 16)
ACCUMULATION_DTYPES = (AUTO, "float32", "bfloat16")
DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
COUNT_SUFFIXES = ("", "K", "M", "B", "T")

_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16"}
BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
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
    if text not in BOOLEANS:
        raise ValueError(f"{name} must be true or false, but is {value!r}")
    return BOOLEANS[text]


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def flag_or_auto(name: str, value: Any) -> bool | Auto:
    if value is None or _is_auto(value):
        return AUTO
    try:
        return flag(name, value)
    except ValueError:
        raise ValueError(f"{name} must be true, false or auto, but is {value!r}") from None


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


def seed(name: str, value: Any) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and int(text) < 2**64):
        raise ValueError(f"{name} must be an integer from 0 to 2**64 - 1, but is {value!r}")
    return int(text)


def _dtype(option: str, value: Any, allowed: tuple[str, ...]) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in allowed:
        choices = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
        raise ValueError(f"{option} must be {choices}, but is {value!r}")
    return name


def state_dtype(name: str, value: Any) -> str:
    return _dtype(name, value, STATE_DTYPES)


def accumulation_dtype(name: str, value: Any) -> str:
    return _dtype(name, value, ACCUMULATION_DTYPES)


def weight_bits(name: str, value: Any) -> int:
    if (bits := number(name, value)) not in WEIGHT_BITS:
        raise ValueError(f"{name} must be 32, 24 or 16, but is {value!r}")
    return int(bits)


def without_separators(text: str) -> str:
    """Returns lower case with no spaces, underscores or commas between thousands."""
    return re.sub(r"[_\s]|,(?=\d{3}(?!\d))", "", text.lower())


def byte_count(name: str, value: Any) -> int:
    """Reads a number of bytes, or a size such as "20GiB" (2**30 each) or "20GB" (10**9 each).

    A bare "20G" is GiB, as it is to Slurm, Docker and `free`.
    """
    match = re.fullmatch(rf"({DECIMAL})(?:([kmgt])(i?b?)|b?)", without_separators(str(value)))
    nbytes = math.inf
    if match:
        power = 1 + "kmgt".index(match[2]) if match[2] else 0
        nbytes = float(match[1]) * (1000 if match[3] == "b" else 1024) ** power
    if not nbytes < 2**62:
        raise ValueError(
            f"{name} must be a number of bytes or a size such as '20GiB', but is {value!r}"
        )
    return int(nbytes)


def byte_count_or_auto(name: str, value: Any) -> int | Auto:
    return AUTO if _is_auto(value) else byte_count(name, value)


def shortened(value: float, base: int = 1000, units: tuple[str, ...] = COUNT_SUFFIXES) -> str:
    """Writes a count or a size with three digits, as in 8.03B."""
    while value >= 999.5 and len(units) > 1:
        value, units = value / base, units[1:]
    return f"{value:{'.3g' if value < 999.5 else '.0f'}}{units[0]}"


def positive_byte_count(name: str, value: Any) -> int:
    if (nbytes := byte_count(name, value)) == 0:
        raise ValueError(f"{name} must be at least one byte, but is {value!r}")
    return nbytes


def thread_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not ((count := number(name, value)).is_integer() and 1 <= count < 2**31):
        raise ValueError(f"{name} must be a positive integer, but is {value!r}")
    return int(count)


def norm_limit(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not (limit := number(name, value)) > 0.0:
        raise ValueError(f"{name} must be positive, or None for no clipping, not {value!r}")
    return limit


class Precision(NamedTuple):
    """The options of a group that choose the format of its state. They have the group's keys."""

    state_dtype: str = "float32"
    weight_bits: int = 32

    @staticmethod
    def of(group: Mapping[str, Any]) -> "Precision":
        keys = filter(group.__contains__, PRECISION_KEYS)
        return Precision(**{key: GROUP_OPTIONS[key](key, group[key]) for key in keys})


PRECISION_KEYS = tuple(Precision()._asdict())
# Groups have these keys only where the user gave them, so that by default they are exactly torch's.
GROUP_OPTIONS: dict[str, Callable[[str, Any], Any]] = {
    "state_dtype": state_dtype,
    "weight_bits": weight_bits,
    "seed": seed,
}


def _with_plain_options(group: Group) -> Group:
    readers = {**dict.fromkeys((*_FLAGS, *_REFUSED), flag), **GROUP_OPTIONS}
    return {
        **group,
        **{key: read(key, group[key]) for key, read in readers.items() if key in group},
    }


def normalized(group: Group) -> Group:
    """Returns a checked copy of `group` in which numbers are numbers and flags are booleans."""
    for name, reason in _REFUSED.items():
        if flag(name, group.get(name)):
            raise ValueError(f"hostadam does not support {name}=True: {reason}")
    return {
        **_with_plain_options(group),
        "lr": _in_range("lr", "learning rate", group["lr"]),
        "eps": _in_range("eps", "epsilon value", group["eps"]),
        "weight_decay": _in_range("weight_decay", "weight_decay value", group["weight_decay"]),
        "betas": tuple(
            _in_range(f"betas[{i}]", f"beta parameter at index {i}", beta, below=1.0)
            for i, beta in enumerate(_pair(group["betas"]))
        ),
    }


def kernel_options(group: Group, group_index: int) -> tuple[_core.Options, bool]:
    """Returns the group's options and its amsgrad as they are now, since schedulers rewrite them.

    Only the binding reads a group. This gives it built-in values in place of any others.
    """
    try:
        if type(group) is not dict or (found := _core.read_group(group)) is None:
            numbers = {key: number(key, group[key]) for key in ("lr", "eps", "weight_decay")}
            betas = tuple(number(f"betas[{i}]", b) for i, b in enumerate(_pair(group["betas"])))
            found = _core.read_group({**_with_plain_options(group), **numbers, "betas": betas})
        if found is None:
            raise ValueError(f"it lacks one of Adam's settings, and has only {list(group)}")
    except ValueError as error:
        raise ValueError(f"parameter group {group_index}: {error}") from None
    return found
