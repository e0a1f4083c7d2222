"""The arguments that hostadam's optimizers have beyond torch's, when they are given elsewhere."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from hostadam._optim.adam import AdamW

DEFAULTS = {
    name: argument.default
    for name, argument in inspect.signature(AdamW).parameters.items()
    if name not in inspect.signature(torch.optim.AdamW).parameters
}


def check(options: Mapping[str, Any]) -> None:
    """Raises ValueError for a name or a value that the optimizer would refuse."""
    if unknown := options.keys() - DEFAULTS.keys():
        raise ValueError(
            f"hostadam has no option {min(unknown)!r}; its options are {', '.join(DEFAULTS)}"
        )
    if options:
        AdamW([{"params": []}], **options)


def parse(optim_args: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """Reads "state_dtype=int8, overlap=true", or the mapping that a YAML file may have instead."""
    if isinstance(optim_args, Mapping):
        pairs = list(optim_args.items())
    else:
        pieces = filter(str.strip, str(optim_args or "").split(","))
        pairs = [(name, value.strip()) for name, _, value in (p.partition("=") for p in pieces)]
    return {
        name.strip().lower().replace("-", "_"): None if str(value).lower() == "none" else value
        for name, value in pairs
    }
