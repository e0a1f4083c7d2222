"""While the takeover is on, other libraries' Adams become hostadam's as they are built.

That cannot wait for the first step, since frameworks wrap an optimizer and load its state before
then, and overlap has to see the first backward.
"""

import contextlib
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

from hostadam._features import Feature
from hostadam._frameworks import adoption, notice, switch, table
from hostadam._frameworks.patching import Function
from hostadam._optim import attach
from hostadam._optim.adam import Adam, AdamW
from hostadam._options import shortened

# These packages' optimizers wrap another one, or are judged when a DeepSpeed engine is built.
_NOT_REPORTED = ("torch.distributed.", "deepspeed.")

_log = logging.getLogger("hostadam")
_is_suspended = ContextVar("is_suspended", default=False)
_is_unannounced = ContextVar("is_unannounced", default=False)
# This has the class and the defaults that each converted optimizer had before.
_originals: "weakref.WeakKeyDictionary[Any, tuple[type, dict[str, Any]]]" = (
    weakref.WeakKeyDictionary()
)


@contextlib.contextmanager
def _set_for_the_block(variable: ContextVar[bool]) -> Iterator[None]:
    token = variable.set(True)
    try:
        yield
    finally:
        variable.reset(token)


def suspended() -> contextlib.AbstractContextManager[None]:
    """The optimizers that this block builds are neither converted nor reported."""
    return _set_for_the_block(_is_suspended)


def unannounced() -> contextlib.AbstractContextManager[None]:
    """This block's optimizers are for a DeepSpeed engine, whose own line has the right sizes."""
    return _set_for_the_block(_is_unannounced)


def _rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def report(message: str) -> None:
    """Logs one line for the whole job, at a level that shows with no logging set up."""
    if _rank_and_world_size()[0] == 0:
        _log.warning("hostadam: %s", message)


def announce(optimizer: Adam, replaced: str, given: Mapping[str, Any]) -> None:
    if _is_unannounced.get():
        return
    kind = next(k for k in type(optimizer).__mro__ if k.__module__.startswith("hostadam."))
    arguments = ", ".join(f"{name}={value}" for name, value in given.items())
    elements, *sizes = attach.expected_size(optimizer)
    least, most = (shortened(n, 1024, (" bytes", " KiB", " MiB", " GiB", " TiB")) for n in sizes)
    memory = f"{least} of host memory"
    if most != least:
        memory += f" ({most} with gradient accumulation)"
    # A framework may yet shard the parameters, and a budget keeps some state on the GPU.
    if _rank_and_world_size()[1] > 1 or "gpu_state_bytes" in given:
        memory = f"at most {memory} on each rank"
    report(
        f"took over {replaced} as hostadam.{kind.__name__}({arguments}); its "
        f"{shortened(elements)} parameters will take {memory}"
    )
    notice.withdraw()


def give_back(optimizer: Any) -> bool:
    """Undoes the conversion of an optimizer that has no state yet. False if it cannot."""
    if optimizer not in _originals or optimizer.state:
        return False
    attach.disown(optimizer, *_originals.pop(optimizer))
    return True


def _convert(construct: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    construct(self, *args, **kwargs)
    if (options := switch.options_for_every_adam()) is None or _is_suspended.get():
        return
    name, original = adoption.class_name(self), (type(self), self.defaults)
    if reason := adoption.obstacle(self):
        report(f"left {name} alone, because {reason}")
        return
    with suspended():
        adoption.adopt(self, **options)
    _originals[self] = original
    announce(self, name, options)


for _family in adoption.FAMILIES:
    _target = f"{_family.name}.__init__"
    table.wraps(_family.module, _target, "to take the optimizer over", Feature.TAKEOVER)(_convert)


@table.wraps(
    "torch.optim.optimizer", "Optimizer.__init__", "to report other optimizers", Feature.TAKEOVER
)
def _report_the_others(construct: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    construct(self, *args, **kwargs)
    name, options = adoption.class_name(self), switch.options_for_every_adam()
    if options is None or _is_suspended.get() or name.startswith(_NOT_REPORTED):
        return
    if isinstance(self, Adam):
        notice.withdraw()
        if options and type(self) in (Adam, AdamW):
            report(
                f"the program builds hostadam.{type(self).__name__} itself, so its own arguments "
                f"count, and not the {' and '.join(options)} given to the takeover"
            )
    elif adoption.family_of(type(self)) is None:
        report(f"left {name} alone, because {adoption.obstacle(self)}")


def _follow_overrides(override: Function, *args: Any, **kwargs: Any) -> None:
    """bitsandbytes lets a program give single parameters their own hyperparameters at any time."""
    override(*args, **kwargs)
    for optimizer in [o for o in _originals if "mng" in vars(o)]:
        if reason := adoption.overridden_in_bitsandbytes(optimizer):
            if not give_back(optimizer):
                raise RuntimeError(
                    f"hostadam has taken over this optimizer, and cannot go on because {reason}; "
                    "give those parameters a group of their own"
                )
            report(f"gave {adoption.class_name(optimizer)} back, because {reason}")


for _method in ("override_config", "register_module_override"):
    _target, _reason = f"GlobalOptimManager.{_method}", "to notice overridden hyperparameters"
    _row = "bitsandbytes.optim.optimizer", _target, _reason, Feature.TAKEOVER, Feature.BITSANDBYTES
    table.wraps(*_row)(_follow_overrides)
