"""Decides, for each DeepSpeed engine, whether hostadam steps it, and gets past its type checks."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from hostadam._frameworks import adoption, table
from hostadam._frameworks.deepspeed import one_pass, resume
from hostadam._frameworks.deepspeed import takeover as takeover
from hostadam._frameworks.patching import Function, replaced
from hostadam._frameworks.table import When
from hostadam._optim import attach
from hostadam._optim.adam import Adam, AdamW
from hostadam._optim.deepspeed_classes import DeepSpeedCPUAdam

_ENGINE = "deepspeed.runtime.engine"
_CPU_ADAM = "deepspeed.ops.adam.cpu_adam"
_PROFILE = attach.Profile(
    int_steps=True,
    keeps_views=True,
    refusals=(
        (
            "max_grad_norm",
            "max_grad_norm cannot be used under DeepSpeed, which steps one part of the model at a "
            "time; set gradient_clipping in the DeepSpeed config",
        ),
        ("int8", "DeepSpeed cannot reshard int8 state; use state_dtype 'bfloat16' under it"),
    ),
)
_BY_NAME: dict[str, type[Adam]] = {"hostadam": Adam, "hostadamw": AdamW}
_log = logging.getLogger("hostadam")


def _obstacle(engine: Any) -> str | None:
    """The feature of this engine's config that needs DeepSpeed's own optimizer."""
    config = engine._config
    zero, offload = config.zero_config, config.zero_config.offload_optimizer
    features = {
        "offload_optimizer to NVMe": offload is not None and offload.device == "nvme",
        "super_offload": getattr(offload, "super_offload", False),
        "zenflow": getattr(zero, "zenflow", None) is not None,
        "reflow": getattr(zero, "reflow", None) is not None,
        "fp16_master_weights_and_grads": engine.fp16_master_weights_and_gradients(),
        "bf16_master_weights_and_grads": getattr(
            engine, "bf16_master_weights_and_gradients", lambda: False
        )(),
    }
    return next((name for name, used in features.items() if used), None)


def _named_class(name: str | None) -> type[Adam] | None:
    return _BY_NAME.get(str(name).lower())


@contextlib.contextmanager
def _accepted(kind: type[Adam]) -> Iterator[None]:
    """DeepSpeed compares classes by identity, and only while it configures the optimizer."""
    rebound = [
        ("deepspeed.ops.adam", "DeepSpeedCPUAdam"),
        ("deepspeed.runtime.zero.stage3", "DeepSpeedCPUAdam"),
        ("deepspeed.runtime.engine", "FusedAdam"),
    ]
    with contextlib.ExitStack() as stack:
        for module, name in rebound:
            stack.enter_context(replaced(importlib.import_module(module), name, kind))
        utils = sys.modules["deepspeed.runtime.zero.utils"]
        supported = [*utils.ZERO_SUPPORTED_OPTIMIZERS, kind, Adam, AdamW]
        stack.enter_context(replaced(utils, "ZERO_SUPPORTED_OPTIMIZERS", supported))
        yield


def _build(engine: Any, configure_basic: Function, parameters: Any) -> Any:
    kind = _named_class(engine.optimizer_name())
    if kind is None:
        return configure_basic(engine, parameters)
    return kind(parameters, **(engine.optimizer_params() or {}))


def _prepare(optimizer: Adam) -> None:
    attach.set_profile(optimizer, _PROFILE)
    # DeepSpeedCPUAdam needs this key to resume from our checkpoints.
    for settings in (optimizer.defaults, *optimizer.param_groups):
        settings.setdefault("bias_correction", True)
    # For the GPU's share of a step under `offload_optimizer.ratio`.
    vars(optimizer).setdefault("adam_w_mode", optimizer.defaults["decoupled_weight_decay"])


def _choose(engine: Any, client: Any) -> tuple[type[Adam] | None, str]:
    """Our class for this engine and what it replaces, or None and why not."""
    name = engine.optimizer_name()
    wanted = takeover.enabled and engine.zero_use_cpu_optimizer()
    obstacle = _obstacle(engine)
    asked = type(client) if client is not None else _named_class(name)
    if asked is not None and issubclass(asked, Adam):
        if obstacle:
            raise ValueError(
                f"hostadam does not support DeepSpeed's {obstacle}; remove it from the config, or "
                "use DeepSpeed's own optimizer, built without hostadam.deepspeed.enable()"
            )
        return asked, "the caller's optimizer" if client is not None else f"the config's {name}"
    if not wanted:
        return None, "the config has no offload_optimizer"
    if obstacle:
        return None, f"it does not support {obstacle}"
    if client is not None:
        source = adoption.class_name(client)
        if not adoption.can_adopt(client):
            return None, f"the optimizer is a {source}"
        adoption.adopt(client)
        return type(client), f"the caller's {source}"
    if name not in ("adam", "adamw"):
        return None, f"the config's optimizer is {name}"
    return DeepSpeedCPUAdam, f"the config's {name}"


@table.wraps(
    _ENGINE, "DeepSpeedEngine._configure_optimizer", "to step ZeRO on hostadam", When.IMPORT
)
def _configure(configure: Function, engine: Any, client: Any, parameters: Any) -> None:
    if callable(client):
        client = client(parameters)
    kind, reason = _choose(engine, client)
    if kind is None:
        with replaced(takeover, "enabled", False):
            configure(engine, client, parameters)
        if takeover.enabled and engine.global_rank == 0:
            _log.warning("hostadam: left the optimizer to DeepSpeed, because %s", reason)
        return

    if client is not None:
        _prepare(client)
    with _accepted(kind):
        configure(engine, client, parameters)
    takeover.count_an_engine()
    resume.place_loaded_state(engine.optimizer, engine.basic_optimizer)
    passes = one_pass.fold_passes(engine.optimizer, engine.basic_optimizer)
    if engine.global_rank == 0:
        groups = engine.basic_optimizer.param_groups
        modes = {"decoupled" if group["decoupled_weight_decay"] else "L2" for group in groups}
        _log.warning(
            "hostadam: took over %s as hostadam.%s, with %s decay; ZeRO stage %d, %s",
            *(reason, type(engine.basic_optimizer).__name__, " and ".join(sorted(modes))),
            *(engine.zero_optimization_stage(), passes),
        )


@table.wraps(
    _ENGINE,
    "DeepSpeedEngine._is_supported_optimizer",
    "to accept HostAdam and HostAdamW",
    When.IMPORT,
)
def know_our_names(is_supported: Function, engine: Any, name: str) -> bool:
    return _named_class(name) is not None or is_supported(engine, name)


@table.wraps(
    _ENGINE,
    "DeepSpeedEngine._configure_basic_optimizer",
    "to build HostAdam and HostAdamW",
    When.IMPORT,
)
def build(configure_basic: Function, engine: Any, parameters: Any) -> Any:
    optimizer = _build(engine, configure_basic, parameters)
    # "torch_adam": true
    if takeover.enabled and adoption.can_adopt(optimizer):
        adoption.adopt(optimizer)
    if isinstance(optimizer, Adam):
        _prepare(optimizer)
    return optimizer


@table.wraps(_CPU_ADAM, "DeepSpeedCPUAdam.__init__", "to build ours after enable()", When.IMPORT)
def become_ours(initialize: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """In the constructor, since the caller may have imported the class before `enable`."""
    if takeover.enabled and type(self) is sys.modules[_CPU_ADAM].DeepSpeedCPUAdam:
        self.__class__ = DeepSpeedCPUAdam
        initialize = DeepSpeedCPUAdam.__init__
    initialize(self, *args, **kwargs)
