"""Accelerate and the transformers Trainer."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from hostadam._features import Feature
from hostadam._frameworks import table, taken_over
from hostadam._frameworks.patching import Function, Undo, assign
from hostadam._optim import attach
from hostadam._optim.adam import Adam
from hostadam._optim.attach import ours

_ACCELERATE = "accelerate.accelerator"
_TRAINER = "transformers.trainer"
_LOAD = table.uses("torch", "load", "to map the optimizer's file while a trainer resumes")

# These are what hostadam's optimizers have beyond torch's.
_OWN_ATTRIBUTES = [name for name in vars(Adam) if name[0] != "_" and not hasattr(Optimizer, name)]


def _forwarded(name: str) -> property:
    """Returns an attribute of Accelerate's wrapper that is its optimizer's, if that is ours."""

    def get(wrapper: Any) -> Any:
        if isinstance(optimizer := vars(wrapper).get("optimizer"), Adam):
            return getattr(optimizer, name)
        if name in taken_over.SHOWN and name not in vars(wrapper) and ours(wrapper):
            return getattr(optimizer, name)
        if name not in vars(wrapper):
            raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")
        return vars(wrapper)[name]

    def assign(wrapper: Any, value: Any) -> None:
        if isinstance(optimizer := vars(wrapper).get("optimizer"), Adam):
            setattr(optimizer, name, value)
        else:
            vars(wrapper)[name] = value

    return property(get, assign)


@table.extends(_ACCELERATE, "AcceleratedOptimizer", "to show our attributes through the wrapper")
def forward_our_attributes(wrapper_class: type) -> Undo:
    undos = [assign(wrapper_class, name, _forwarded(name)) for name in _OWN_ATTRIBUTES]
    return lambda: [undo() for undo in undos]


_SUBSTITUTE = _ACCELERATE, "map_pytorch_optim_to_deepspeed"


@table.wraps(*_SUBSTITUTE, "to keep the optimizer under ZeRO offload")
def keep_the_optimizer(substitute: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Under ZeRO offload, Accelerate builds a DeepSpeedCPUAdam in place of any optimizer."""
    return optimizer if ours(optimizer) else substitute(optimizer, *args, **kwargs)


@table.wraps(*_SUBSTITUTE, "to keep an AdamW's kind of decay", Feature.TAKEOVER)
def keep_the_decay(substitute: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    substituted = substitute(optimizer, *args, **kwargs)
    # It takes 8-bit and other third-party AdamW classes for Adam with L2 decay.
    is_adamw = "adamw" in type(optimizer).__name__.lower()
    if is_adamw and substituted is not optimizer and hasattr(substituted, "adam_w_mode"):
        substituted.adam_w_mode = True
    return substituted


@table.wraps(_ACCELERATE, "AcceleratedOptimizer.__init__", "to keep the state off the GPU")
def stay_on_the_host(
    wrap: Function,
    self: Any,
    optimizer: Any,
    device_placement: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    wrap(self, optimizer, device_placement and ours(optimizer) is None, *args, **kwargs)


@table.wraps(_ACCELERATE, "Accelerator.load_state", "to map the optimizer's file on the host")
def load_state_on_the_host(load: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(ours, self._optimizers)):
        return load(self, *args, **kwargs)
    kwargs["map_location"] = kwargs.get("map_location") or "cpu"
    with _resuming(self, self._optimizers):
        return load(self, *args, **kwargs)


def _read_optimizer_file(can_map: bool, load: Function, f: Any, *args: Any, **options: Any) -> Any:
    """Wraps `torch.load`. A mapped file takes no memory beside the optimizer's copy of it."""
    if not args and isinstance(f, str | Path) and Path(f).name.startswith("optimizer"):
        options["map_location"] = "cpu"
        # torch can map only the format that it has written since version 1.6.
        options["mmap"] = can_map and zipfile.is_zipfile(f)
    return load(f, *args, **options)


@contextlib.contextmanager
def _resuming(accelerator: Any, optimizers: list[Any]) -> Iterator[None]:
    # A sharded FSDP1 load fills only the state that exists, so a new optimizer would get none.
    if getattr(accelerator.state, "fsdp_plugin", None) is not None:
        for optimizer in filter(None, map(ours, optimizers)):
            attach.create_state(optimizer)
    # torch's optimizers would go on using a mapped file, which the next save may overwrite.
    read = functools.partial(_read_optimizer_file, all(map(ours, optimizers)))
    with _LOAD.wrapped(read), attach.private_dicts():
        yield


@table.wraps(
    _TRAINER, "Trainer._load_optimizer_and_scheduler", "to map the optimizer's file on the host"
)
def load_on_the_host(load: Function, self: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    """With several ranks, Trainer reads the optimizer's file straight onto the GPU."""
    if checkpoint is None or ours(self.optimizer) is None:
        return load(self, checkpoint, *args, **kwargs)
    with _resuming(self.accelerator, [self.optimizer]):
        return load(self, checkpoint, *args, **kwargs)
