"""`hostadam.overlap(x)`, for a trainer, an Accelerator or Fabric."""

import contextlib
import functools
import importlib
import logging
from typing import Any

from hostadam._frameworks import table
from hostadam._frameworks.patching import Function
from hostadam._optim import attach
from hostadam._optim.adam import check_overlap_options
from hostadam._optim.attach import ours

_log = logging.getLogger("hostadam")
# An Accelerator or Fabric keeps the options in this attribute, which is pickled with it.
_OPTIONS = "_hostadam_overlap"


def _turn_on(optimizers: list[Any], model: Any, options: dict[str, Any]) -> contextlib.ExitStack:
    """Closing the result puts each optimizer back as it was."""
    undo = contextlib.ExitStack()
    if not (found := list(filter(None, map(ours, optimizers)))):
        kinds = ", ".join(type(getattr(o, "optimizer", o)).__name__ for o in optimizers)
        raise ValueError(
            f"hostadam.overlap() needs the trainer to step a hostadam optimizer itself, but it "
            f"steps {kinds}. Under DeepSpeed, call hostadam.deepspeed.enable(overlap=True)"
        )
    for optimizer in found:
        before = attach.config_of(optimizer)
        optimizer.overlap(model, **options)
        if not before.overlap:
            restored = {"overlap": False, "offload_gradients": before.offload_gradients}
            undo.callback(attach.configure, optimizer, restored)
            # Lightning clears a step's gradients only in the next step, and these are not needed.
            undo.callback(optimizer.zero_grad)
    _log.warning("hostadam: overlap is on")
    return undo


class _Callback:
    """The methods of a transformers or Lightning callback that keeps overlap on while it trains."""

    def __init__(self, package: str, options: dict[str, Any], trainer: Any = None) -> None:
        self._package, self._options, self._trainer = package, options, trainer
        self._undo = contextlib.ExitStack()

    def _begin(self, optimizers: list[Any], model: Any) -> None:
        # After running out of memory, a trainer begins again without having ended.
        self._undo.close()
        self._undo = _turn_on(optimizers, model, self._options)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._begin([self._trainer.optimizer], self._trainer.model_wrapped)

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._begin(trainer.optimizers, trainer.strategy.model)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    def on_exception(self, *_: Any) -> None:
        # Lightning is about to move the model, and the first error is the one to report.
        with contextlib.suppress(RuntimeError):
            self._undo.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self._package, self._options), {"_trainer": self._trainer}


@functools.cache
def _callback_class(package: str) -> type:
    """Each trainer accepts only subclasses of its own callback, which we may import only now."""
    module = importlib.import_module(package)
    base = module.TrainerCallback if package == "transformers" else module.Callback
    return type("HostAdamOverlap", (_Callback, base), {})


def _callback(package: str, *arguments: Any) -> Any:
    return _callback_class(package)(package, *arguments)


def _turn_on_for(owner: Any, optimizers: list[Any]) -> None:
    """Acts on the optimizers that an Accelerator or Fabric has just wrapped."""
    found = list(filter(None, map(ours, optimizers)))
    for optimizer in found:
        # Under FSDP2, Accelerate has swapped the parameters.
        attach.follow_groups(optimizer)
    if found and (options := getattr(owner, _OPTIONS, None)) is not None:
        _turn_on(found, True, options)


def _after_wrapping(wrap: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrap(self, *args, **kwargs)
    _turn_on_for(self, list(result) if isinstance(result, list | tuple) else [result])
    return result


_REASON = "to follow the optimizers that it wraps"
table.wraps("accelerate.accelerator", "Accelerator.prepare", _REASON)(_after_wrapping)
for _package in ("lightning.fabric", "lightning_fabric"):
    for _method in ("setup", "setup_optimizers"):
        table.wraps(f"{_package}.fabric", f"Fabric.{_method}", _REASON)(_after_wrapping)


def overlap(trainer: Any, **options: Any) -> None:
    """Overlaps the update under a transformers or Lightning `Trainer`, an Accelerator or Fabric.

    Args:
        options: as for `Adam.overlap`.
    """
    check_overlap_options(options)
    bases = {kind.__name__: kind.__module__ for kind in type(trainer).__mro__}
    if hasattr(trainer, "callback_handler"):
        trainer.add_callback(_callback("transformers", options, trainer))
    elif hasattr(trainer, "precision_plugin"):
        # The package has two names, and each accepts only its own callbacks.
        trainer.callbacks.append(_callback(bases["Trainer"].partition(".trainer")[0], options))
    elif "Fabric" in bases and trainer._models_setup:
        raise ValueError("call hostadam.overlap(fabric) before fabric.setup()")
    elif "Fabric" in bases or "Accelerator" in bases:
        setattr(trainer, _OPTIONS, options)
        _turn_on_for(trainer, getattr(trainer, "_optimizers", []))
    else:
        raise TypeError(
            f"hostadam.overlap() takes a Trainer, an Accelerator or Fabric, not a "
            f"{type(trainer).__name__}; in your own loop, give the optimizer overlap=True"
        )
