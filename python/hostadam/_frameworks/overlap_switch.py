"""`hostadam.overlap(trainer)`, for the transformers Trainer and Lightning's."""

import contextlib
import importlib
import logging
import math
from typing import Any

import torch
from torch import nn

from hostadam import _options
from hostadam._frameworks.patching import replaced
from hostadam._optim import attach
from hostadam._optim.adam import Adam
from hostadam._optim.attach import ours

_log = logging.getLogger("hostadam")


class _Switch:
    """Keeps overlap on from the start of training to its end."""

    def __init__(self, early: bool, options: dict[str, Any]) -> None:
        self.early = _options.flag("early", early)
        self._options = options
        self.undo = contextlib.ExitStack()

    def turn_on(
        self, optimizer: Any, model: nn.Module, limit: float, micro_batches: int, reader: str | None
    ) -> Adam | None:
        """Returns the optimizer if it now does the clipping. `reader` needs `.grad` as it is."""
        self.undo.close()
        inner = ours(optimizer)
        if inner is None:
            kind = type(getattr(optimizer, "optimizer", optimizer)).__name__
            raise ValueError(
                f"hostadam.overlap() needs the trainer to step a hostadam optimizer itself, but it "
                f"steps a {kind}. Under DeepSpeed no overlap is possible"
            )
        if attach.is_replicated(model):
            reader = "DDP"
        asked = _options.flag("offload_gradients", self._options.get("offload_gradients", True))
        offloads = asked and reader is None
        if reader is not None:
            _log.warning("hostadam: overlap is on, and gradients stay in place for %s", reader)
        self.undo.callback(setattr, inner, "max_grad_norm", inner.max_grad_norm)
        if offloads and limit > 0:
            inner.max_grad_norm = min(limit, inner.max_grad_norm or math.inf)
        options = {**self._options, "offload_gradients": offloads}
        inner.overlap(model, micro_batches=micro_batches if self.early else None, **options)
        self.undo.callback(inner.overlap, None)
        if offloads:
            # Lightning clears a step's gradients only in the next step. Turning overlap off would
            # bring the last ones back to the GPU, which may have no room for them.
            self.undo.callback(inner.zero_grad)
        return inner if offloads else None


def _add_to_transformers(trainer: Any, switch: _Switch) -> None:
    from transformers import TrainerCallback

    class Overlap(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
            accelerator = trainer.accelerator
            # Trainer logs the norm even where it does not clip, which an early start must forgo.
            limit = args.max_grad_norm or (0 if switch.early else math.inf)
            reader = "the GradScaler" if accelerator.scaler is not None else None
            accumulation = args.gradient_accumulation_steps
            model = trainer.model_wrapped
            if inner := switch.turn_on(trainer.optimizer, model, limit, accumulation, reader):

                def norm(*_: Any, **__: Any) -> torch.Tensor | None:
                    value = attach.measure_norm(inner)
                    return None if value is None else torch.tensor(value)

                switch.undo.enter_context(replaced(accelerator, "clip_grad_norm_", norm))

        def on_train_end(self, *_: Any, **__: Any) -> None:
            switch.undo.close()

    trainer.add_callback(Overlap())


def _add_to_lightning(trainer: Any, switch: _Switch) -> None:
    # The package has two names, and each accepts only its own callbacks.
    module = next(
        k.__module__ for k in reversed(type(trainer).__mro__) if "lightning" in k.__module__
    )
    lightning = importlib.import_module(module.partition(".trainer")[0])

    class Overlap(lightning.Callback):  # type: ignore[misc, name-defined]
        def on_train_start(self, *_: Any) -> None:
            if len(trainer.optimizers) != 1:
                raise ValueError(
                    f"hostadam.overlap() handles one optimizer, not {len(trainer.optimizers)}; "
                    "call overlap(model) on each"
                )
            plugin, limit = trainer.precision_plugin, trainer.gradient_clip_val or 0
            reader = None
            if getattr(plugin, "scaler", None) is not None:
                reader = "the GradScaler"
            elif limit and trainer.gradient_clip_algorithm == "value":
                reader = "clipping by value"
            accumulation = trainer.accumulate_grad_batches
            model = trainer.strategy.model
            if inner := switch.turn_on(trainer.optimizers[0], model, limit, accumulation, reader):
                own = inner.max_grad_norm

                def clip(_: Any, clip_val: float) -> None:
                    # A module's configure_gradient_clipping may choose another value at each step.
                    inner.max_grad_norm = own if clip_val == limit else clip_val

                switch.undo.enter_context(replaced(plugin, "clip_grad_by_norm", clip))

        def on_train_end(self, *_: Any) -> None:
            switch.undo.close()

        def on_exception(self, *_: Any) -> None:
            # Lightning is about to move the model, and the first error is the one to report.
            with contextlib.suppress(RuntimeError):
                switch.undo.close()

    trainer.callbacks.append(Overlap())


def overlap(trainer: Any, *, early: bool = False, **options: Any) -> None:
    """Overlaps the update of a transformers or Lightning `Trainer`, and takes over its clipping.

    Args:
        early: starts each update during the last backward. The trainer must not clip.
        options: `offload_gradients` and `bytes_in_flight`, as for `Adam.overlap`.
    """
    if unknown := options.keys() - {"offload_gradients", "bytes_in_flight"}:
        raise TypeError(f"overlap() got an unexpected keyword argument {min(unknown)!r}")
    if hasattr(trainer, "callback_handler"):
        _add_to_transformers(trainer, _Switch(early, options))
    elif hasattr(trainer, "precision_plugin"):
        _add_to_lightning(trainer, _Switch(early, options))
    else:
        raise TypeError(
            f"hostadam.overlap() takes a transformers or Lightning Trainer, not a "
            f"{type(trainer).__name__}; in your own loop, call optimizer.overlap(model)"
        )
