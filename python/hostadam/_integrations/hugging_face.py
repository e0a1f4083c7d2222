"""Accelerate and the transformers Trainer."""

from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer

from hostadam._integrations import adoption, distributed_checkpoint
from hostadam._integrations.deepspeed_engine import takeover
from hostadam._integrations.patching import Function, around, ours, wrapped
from hostadam._optimizer import Adam

# What hostadam's optimizers have beyond torch's.
_OWN_ATTRIBUTES = [name for name in vars(Adam) if name[0] != "_" and not hasattr(Optimizer, name)]


def _forwarded(name: str) -> property:
    """An attribute of Accelerate's wrapper that is its optimizer's, if that is one of ours."""

    def get(wrapper: Any) -> Any:
        if (optimizer := ours(wrapper)) is not None:
            return getattr(optimizer, name)
        if name not in vars(wrapper):
            raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")
        return vars(wrapper)[name]

    def assign(wrapper: Any, value: Any) -> None:
        if (optimizer := ours(wrapper)) is not None:
            setattr(optimizer, name, value)
        else:
            vars(wrapper)[name] = value

    return property(get, assign)


def patch_accelerate(module: ModuleType) -> None:
    for name in _OWN_ATTRIBUTES:
        setattr(module.AcceleratedOptimizer, name, _forwarded(name))

    @around(module, "map_pytorch_optim_to_deepspeed")
    def keep_the_optimizer(substitute: Function, optimizer: Any) -> Any:
        """Under ZeRO offload, Accelerate builds a DeepSpeedCPUAdam in place of any optimizer."""
        if ours(optimizer) or (takeover.enabled and adoption.can_adopt(optimizer)):
            return optimizer
        substituted = substitute(optimizer)
        # It takes 8-bit and other third-party AdamW classes for Adam with L2 decay.
        if ours(substituted) and "adamw" in type(optimizer).__name__.lower():
            substituted.adam_w_mode = True
        return substituted

    @around(module.AcceleratedOptimizer, "__init__")
    def stay_on_the_host(
        wrap: Function, self: Any, optimizer: Any, device_placement: bool = True, scaler: Any = None
    ) -> None:
        wrap(self, optimizer, device_placement and ours(optimizer) is None, scaler)

    @around(module.Accelerator, "load_state")
    def load_on_the_host(load: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(ours, self._optimizers)):
            kwargs["map_location"] = kwargs.get("map_location") or "cpu"
            _prime_for_fsdp(self, self._optimizers)
        return load(self, *args, **kwargs)


def _prime_for_fsdp(accelerator: Any, optimizers: list[Any]) -> None:
    """A sharded FSDP1 load fills only the state that exists, so a new optimizer would get none."""
    if getattr(accelerator.state, "fsdp_plugin", None) is not None:
        for optimizer in filter(None, map(ours, optimizers)):
            distributed_checkpoint.create_state(optimizer)


def patch_trainer(module: ModuleType) -> None:
    @around(module.Trainer, "create_optimizer")
    def honour_the_arguments(create: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        """With `optimizer_cls_and_kwargs`, Trainer drops its own learning rate, betas and eps."""
        kind, given = getattr(self, "optimizer_cls_and_kwargs", None) or (None, {})
        if not (isinstance(kind, type) and issubclass(kind, Adam)):
            return create(self, *args, **kwargs)
        settings = {
            "lr": self.args.learning_rate,
            "betas": (self.args.adam_beta1, self.args.adam_beta2),
            "eps": self.args.adam_epsilon,
            **given,
        }
        with mock.patch.object(self, "optimizer_cls_and_kwargs", (kind, settings)):
            return create(self, *args, **kwargs)

    @around(module.Trainer, "_load_optimizer_and_scheduler")
    def load_on_the_host(load: Function, self: Any, checkpoint: str | None) -> Any:
        """With several ranks, Trainer reads the optimizer's file straight onto the GPU."""
        if checkpoint is None or ours(self.optimizer) is None:
            return load(self, checkpoint)
        _prime_for_fsdp(self.accelerator, [self.optimizer])
        with wrapped(torch, "load", _onto_the_host):
            return load(self, checkpoint)


def _onto_the_host(load: Function, *args: Any, **kwargs: Any) -> Any:
    return load(*args, **{**kwargs, "map_location": "cpu"})
