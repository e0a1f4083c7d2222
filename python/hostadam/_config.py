"""The options that hostadam has beyond torch's, each declared once.

The constructors, `enable()`, the flags of `hostadam run`, Trainer's `optim_args`, DeepSpeed's JSON
and a pickled optimizer all read this declaration.
"""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from hostadam import _options
from hostadam._options import AUTO, Auto
from hostadam._torch import norm_groups

_Value = TypeVar("_Value")
_Class = TypeVar("_Class", bound=type)


def _option(default: _Value, parse: Callable[[str, Any], _Value], description: str) -> _Value:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": description})


@dataclasses.dataclass(frozen=True)
class Config:
    """The checked options of one optimizer."""

    state_dtype: str = _option(
        "float32",
        _options.state_dtype,
        "how Adam's two moments are stored in RAM: float32, bfloat16 or int8.",
    )
    weight_bits: int = _option(
        32,
        _options.weight_bits,
        "how many bits of a bf16 weight's exact value are kept: 32, 24 or 16. The GPU has 16 of "
        "them, and RAM the rest.",
    )
    seed: int = _option(0, _options.seed, "seeds the noise with which the smaller formats round.")
    num_threads: int | None = _option(
        None,
        _options.thread_count,
        "the most threads for the update. The default is this rank's share of the CPUs.",
    )
    max_grad_norm: float | None = _option(
        None,
        _options.norm_limit,
        "clips the gradients to this norm within the update, and skips a step whose norm is not "
        "finite. A job that clips by itself does not need it.",
    )
    grad_norm_group: Any = _option(  # noqa: RUF009
        None,
        norm_groups.parse,
        "tells that clipping what the other ranks hold: replicated for the same parameters, or "
        "world for other parts of the model. FSDP2 does not need it.",
    )
    overlap: bool = _option(
        False, _options.flag, "runs the update during the next forward. The job needs no change."
    )
    offload_gradients: bool | Auto = _option(  # noqa: RUF009
        AUTO,
        _options.flag_or_auto,
        "which gradients move to RAM during backward: true for all, false for none, or auto, the "
        "default, for those that do not fit on the GPU.",
    )
    bytes_in_flight: int = _option(
        512 << 20,
        _options.positive_byte_count,
        "how many bytes of gradients may wait for their copy to RAM before backward pauses.",
    )
    accumulation_dtype: str = _option(
        AUTO,
        _options.accumulation_dtype,
        "how micro-batches are summed in RAM: auto, the default, as torch sums them, float32, or "
        "bfloat16 with random rounding.",
    )
    gpu_state_bytes: Any = _option(  # noqa: RUF009
        cast(Any, 0),
        _options.byte_count_or_auto,
        "how much of each GPU may hold optimizer state: a size such as 20GiB, or auto for what the "
        "job leaves free.",
    )

    @property
    def offloads_gradients(self) -> bool:
        """Whether all of them leave, however much room the GPU has."""
        return self.offload_gradients is True

    @property
    def may_offload_gradients(self) -> bool:
        return self.offload_gradients is not False

    def with_options(self, options: Mapping[str, Any]) -> "Config":
        return dataclasses.replace(self, **parse(options))

    def changes(self, *names: str) -> dict[str, Any]:
        """Returns the options that differ from their defaults, among these or among all."""
        values = {name: getattr(self, name) for name in names or OPTIONS}
        return {name: value for name, value in values.items() if value != OPTIONS[name].default}


OPTIONS = {field.name: field for field in dataclasses.fields(Config)}
# These two together leave the gradients and the update as torch has them.
NO_OVERLAP = {"overlap": False, "offload_gradients": False}


class UnknownOption(TypeError, ValueError):
    """The error for a name that is no option. A call expects one base, and a file the other."""


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with checked values, or raises ValueError."""
    if unknown := options.keys() - OPTIONS.keys():
        raise UnknownOption(
            f"hostadam has no option {min(unknown)!r}; its options are {', '.join(OPTIONS)}"
        )
    return {name: OPTIONS[name].metadata["parse"](name, value) for name, value in options.items()}


def is_flag(name: str) -> bool:
    return OPTIONS[name].metadata["parse"] in (_options.flag, _options.flag_or_auto)


def shows_the_options(kind: _Class) -> _Class:
    """Spells a constructor's `**options` out, for `help()` and for tools such as LightningCLI."""
    constructor = vars(kind)["__init__"]
    *torchs, _ = inspect.signature(constructor).parameters.values()
    ours = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=o.default, annotation=Any)
        for name, o in OPTIONS.items()
    ]
    constructor.__signature__ = inspect.Signature([*torchs, *ours])
    indents: Any = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    lines = (textwrap.fill(f"{n}: {o.metadata['help']}", 96, **indents) for n, o in OPTIONS.items())
    kind.__doc__ = "\n".join([inspect.cleandoc(kind.__doc__ or ""), "", "Args:", *lines])
    return kind
