"""`hostadam.overlap(x)`, for a trainer, an Accelerator or Fabric."""

import contextlib
import functools
import importlib
import logging
from typing import Any

from hostadam import _options
from hostadam._frameworks import table
from hostadam._frameworks.patching import Function, replaced
from hostadam._optim import attach_overlap
from hostadam._optim.adam import Adam
from hostadam._optim.attach import ours

_log = logging.getLogger("hostadam")
# An Accelerator or Fabric keeps its switch in this attribute, which is pickled with it.
_SWITCH = "_hostadam_overlap"
# These run between backward and step, where an early update allows neither reads nor changes.
_TRANSFORMERS_HOOKS = ("on_pre_optimizer_step",)
_LIGHTNING_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_LIGHTNING_MODULE_HOOKS = ("backward", "optimizer_step", "configure_gradient_clipping")


class _Switch:
    """Keeps overlap on from the start of training to its end."""

    def __init__(self, early: bool, options: dict[str, Any]) -> None:
        self.early, self.options = early, options
        self._optimizers: list[Adam] = []
        self._starts_early = False
        self._backwards = 0
        self._was_last = False
        self.undo = contextlib.ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Switch, (self.early, self.options)

    def turn_on(self, optimizers: list[Any], model: Any, obstacle: str | None) -> None:
        """`obstacle` is the feature of the trainer that rules out an early start."""
        self._optimizers = list(filter(None, map(ours, optimizers)))
        if not self._optimizers:
            kinds = ", ".join(type(getattr(o, "optimizer", o)).__name__ for o in optimizers)
            raise ValueError(
                f"hostadam.overlap() needs the trainer to step a hostadam optimizer itself, but it "
                f"steps {kinds}. Under DeepSpeed, call hostadam.deepspeed.enable(overlap=True)"
            )
        for optimizer in self._optimizers:
            # An optimizer that was built with overlap=True keeps it after training.
            was_on = attach_overlap.is_overlapping(optimizer)
            optimizer.overlap(model, **self.options)
            if not was_on:
                self.undo.callback(optimizer.overlap, None)
                # Lightning clears a step's gradients only in the next step. Turning overlap off
                # would bring the last ones back to the GPU, which may have no room for them.
                self.undo.callback(optimizer.zero_grad)

        params = (p for o in self._optimizers for group in o.param_groups for p in group["params"])
        if any(map(attach_overlap.is_replicated, params)):
            obstacle = "DDP"
        elif any(optimizer.max_grad_norm for optimizer in self._optimizers):
            obstacle = "max_grad_norm"
        self._starts_early = self.early and obstacle is None
        self.end_step()
        how = "with" if self._starts_early else "without"
        why = f", because of {obstacle}" if self.early and obstacle else ""
        _log.warning("hostadam: overlap is on, %s an early start%s", how, why)

    def before_backward(self, is_last: bool) -> None:
        # A trainer that runs backward again after the last micro-batch does so in its first step.
        self._starts_early &= not self._was_last
        self._backwards, self._was_last = self._backwards + 1, is_last
        for optimizer in self._optimizers:
            count = self._backwards if is_last and self._starts_early else 0
            attach_overlap.expect_micro_batches(optimizer, count)

    def end_step(self) -> None:
        self._backwards, self._was_last = 0, False


def _overridden(users: list[Any], base: type, names: tuple[str, ...]) -> str | None:
    """Names the first of these hooks that one of the user's objects defines."""
    for user in users:
        for name in names:
            if getattr(getattr(user, name), "__func__", None) is not getattr(base, name):
                return f"{type(user).__name__}.{name}"
    return None


def _first(features: dict[str, Any]) -> str | None:
    return next((name for name, is_used in features.items() if is_used), None)


class _TransformersCallback:
    def __init__(self, switch: _Switch, trainer: Any) -> None:
        self._switch, self._trainer = switch, trainer

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        trainer, switch = self._trainer, self._switch
        accelerator, base = trainer.accelerator, type(self).__mro__[-2]
        features = {
            "clipping": args.max_grad_norm,
            "the GradScaler": accelerator.scaler,
            "auto_find_batch_size": args.auto_find_batch_size,
        }
        callbacks = trainer.callback_handler.callbacks
        obstacle = _first(features) or _overridden(callbacks, base, _TRANSFORMERS_HOOKS)
        # After running out of memory, Trainer begins again without having ended.
        switch.undo.close()
        switch.turn_on([trainer.optimizer], trainer.model_wrapped, obstacle)
        backward = accelerator.backward

        def announce(*args: Any, **kwargs: Any) -> Any:
            switch.before_backward(accelerator.sync_gradients)
            return backward(*args, **kwargs)

        if switch.early:
            switch.undo.enter_context(replaced(accelerator, "backward", announce))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._switch.end_step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._switch.undo.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (_TransformersCallback, "transformers", self._switch, None), vars(self)


class _LightningCallback:
    def __init__(self, switch: _Switch, package: str) -> None:
        self._switch, self._package = switch, package

    def on_train_start(self, trainer: Any, module: Any) -> None:
        lightning = importlib.import_module(self._package)
        finders = lightning.callbacks.BatchSizeFinder
        features = {
            "clipping": trainer.gradient_clip_val,
            "the GradScaler": getattr(trainer.precision_plugin, "scaler", None),
            "manual optimization": not module.automatic_optimization,
            "BatchSizeFinder": any(isinstance(c, finders) for c in trainer.callbacks),
        }
        module_hooks = (*_LIGHTNING_HOOKS, *_LIGHTNING_MODULE_HOOKS)
        obstacle = (
            _first(features)
            or _overridden([module], lightning.LightningModule, module_hooks)
            or _overridden(trainer.callbacks, lightning.Callback, _LIGHTNING_HOOKS)
        )
        self._switch.undo.close()
        self._switch.turn_on(trainer.optimizers, trainer.strategy.model, obstacle)

    def on_before_backward(self, trainer: Any, *_: Any) -> None:
        if self._switch.early:
            self._switch.before_backward(not trainer.fit_loop._should_accumulate())

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not trainer.fit_loop._should_accumulate():
            self._switch.end_step()

    def on_train_end(self, *_: Any) -> None:
        self._switch.undo.close()

    def on_exception(self, *_: Any) -> None:
        # Lightning is about to move the model, and the first error is the one to report.
        with contextlib.suppress(RuntimeError):
            self._switch.undo.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (_LightningCallback, self._package, self._switch, self._package)


@functools.cache
def _callback_class(methods: type, package: str) -> type:
    """Each trainer accepts only subclasses of its own callback, which we may import only now."""
    module = importlib.import_module(package)
    base = module.TrainerCallback if package == "transformers" else module.Callback
    return type("HostAdamOverlap", (methods, base), {})


def _callback(methods: type, package: str, *arguments: Any) -> Any:
    return _callback_class(methods, package)(*arguments)


def _turn_on_for(owner: Any, optimizers: list[Any]) -> None:
    """Acts on the optimizers that an Accelerator or Fabric has just wrapped."""
    found = list(filter(None, map(ours, optimizers)))
    for optimizer in found:
        # Under FSDP2, Accelerate has swapped the parameters.
        attach_overlap.follow_groups(optimizer)
    if found and (switch := getattr(owner, _SWITCH, None)) is not None:
        switch.turn_on(found, True, "a loop that hostadam cannot see")


def _after_wrapping(wrap: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrap(self, *args, **kwargs)
    _turn_on_for(self, list(result) if isinstance(result, list | tuple) else [result])
    return result


_REASON = "to turn overlap on for the optimizers that it wraps"
table.wraps("accelerate.accelerator", "Accelerator.prepare", _REASON)(_after_wrapping)
for _package in ("lightning.fabric", "lightning_fabric"):
    for _method in ("setup", "setup_optimizers"):
        table.wraps(f"{_package}.fabric", f"Fabric.{_method}", _REASON)(_after_wrapping)


def overlap(trainer: Any, *, early: bool = False, **options: Any) -> None:
    """Overlaps the update under a transformers or Lightning `Trainer`, an Accelerator or Fabric.

    Args:
        early: starts each update during the last backward, unless the trainer rules that out.
        options: `offload_gradients` and `bytes_in_flight`, as for `Adam.overlap`.
    """
    if unknown := options.keys() - {"offload_gradients", "bytes_in_flight"}:
        raise TypeError(f"overlap() got an unexpected keyword argument {min(unknown)!r}")
    switch = _Switch(_options.flag("early", early), options)
    bases = {kind.__name__: kind.__module__ for kind in type(trainer).__mro__}
    if hasattr(trainer, "callback_handler"):
        trainer.add_callback(_callback(_TransformersCallback, "transformers", switch, trainer))
    elif hasattr(trainer, "precision_plugin"):
        # The package has two names, and each accepts only its own callbacks.
        package = bases["Trainer"].partition(".trainer")[0]
        trainer.callbacks.append(_callback(_LightningCallback, package, switch, package))
    elif "Fabric" in bases and trainer._models_setup:
        raise ValueError("call hostadam.overlap(fabric) before fabric.setup()")
    elif "Fabric" in bases or "Accelerator" in bases:
        setattr(trainer, _SWITCH, switch)
        _turn_on_for(trainer, getattr(trainer, "_optimizers", []))
    else:
        raise TypeError(
            f"hostadam.overlap() takes a Trainer, an Accelerator or Fabric, not a "
            f"{type(trainer).__name__}; in your own loop, give the optimizer overlap=True"
        )
