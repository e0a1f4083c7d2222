"""Decides, for each DeepSpeed engine, whether hostadam steps it, and gets past its type checks."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from hostadam import _options
from hostadam._advice import voice
from hostadam._config import NO_OVERLAP, Config
from hostadam._features import Feature
from hostadam._frameworks import adoption, notice, switch, table
from hostadam._frameworks.deepspeed import json_optimizer
from hostadam._frameworks.deepspeed.route import Route
from hostadam._frameworks.patching import Function
from hostadam._frameworks.takeover import counterpart, suspended
from hostadam._optim import attach
from hostadam._optim.adam import Adam

_ENGINE = "deepspeed.runtime.engine"
_FORCES_ITS_OWN, _BUILDS, _ENGINES_FUSED_ADAM, _STAGE_3S_CPU_ADAM, _SUPPORTED = (
    table.uses(module, target, "to have one engine accept our optimizer", Feature.ZERO)
    for module, target in (
        (_ENGINE, "DeepSpeedEngine.zero_force_ds_cpu_optimizer"),
        (_ENGINE, "DeepSpeedEngine._configure_basic_optimizer"),
        (_ENGINE, "FusedAdam"),
        ("deepspeed.runtime.zero.stage3", "DeepSpeedCPUAdam"),
        ("deepspeed.runtime.zero.utils", "ZERO_SUPPORTED_OPTIMIZERS"),
    )
)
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
        (
            "overlap",
            "under DeepSpeed, turn overlap on with hostadam.deepspeed.enable(overlap=True)",
        ),
        ("weight_bits", "DeepSpeed keeps its own fp32 master weights, so weight_bits must be 32"),
        (
            "gpu_state_bytes",
            "gpu_state_bytes cannot be used under DeepSpeed; ZeRO-3's offload_optimizer.ratio "
            "keeps a part of the state on the GPU",
        ),
    ),
)


def check_options(options: Mapping[str, Any]) -> None:
    """Raises ValueError for one that no engine could take."""
    _PROFILE.check(Config().with_options(options).with_options(NO_OVERLAP), [dict(options)])


def _obstacle(engine: Any) -> str | None:
    """Returns the feature of this engine's config that needs DeepSpeed's own optimizer."""
    zero = engine._config.zero_config
    offload = zero.offload_optimizer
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


def _why_left(engine: Any, client: Any) -> str | None:
    """Says why `enable()` does not apply to an engine whose optimizer is not hostadam's."""
    if not engine.zero_use_cpu_optimizer():
        return "the config has no offload_optimizer"
    if client is None:
        name, params = engine.optimizer_name(), engine.optimizer_params() or {}
        if name not in json_optimizer.DEEPSPEEDS_NAMES:
            return f"the config's optimizer is {name}"
        ignores_amsgrad = params.get("amsgrad") and not params.get("torch_adam")
    elif adoption.obstacle(client) is None:
        amsgrad = any(group.get("amsgrad") for group in client.param_groups)
        ignores_amsgrad = amsgrad and hasattr(client, "adam_w_mode")
    else:
        return f"the optimizer is a {adoption.class_name(client)}, and {adoption.obstacle(client)}"
    return "amsgrad is set, which DeepSpeed's Adam does not apply" if ignores_amsgrad else None


def _any_class_offloads(engine: Any) -> contextlib.AbstractContextManager[None]:
    return _FORCES_ITS_OWN.replaced(lambda: False, on=engine)


@contextlib.contextmanager
def _accepted(engine: Any, kind: type) -> Iterator[None]:
    """DeepSpeed compares classes by identity, and only while it configures the optimizer.

    The name in `deepspeed.ops.adam` stays, since modules that are imported meanwhile would keep it.
    """
    importlib.import_module(_STAGE_3S_CPU_ADAM.module)
    supported = importlib.import_module(_SUPPORTED.module).ZERO_SUPPORTED_OPTIMIZERS
    with (
        _STAGE_3S_CPU_ADAM.replaced(kind),
        _ENGINES_FUSED_ADAM.replaced(kind),
        _SUPPORTED.replaced([*supported, kind]),
        _any_class_offloads(engine),
    ):
        yield


def _prepared(optimizer: Any) -> Any:
    worker = attach.ours(optimizer)
    assert worker is not None
    attach.set_profile(worker, _PROFILE)
    # DeepSpeedCPUAdam needs this key to resume from our checkpoints.
    for settings in (optimizer.defaults, *optimizer.param_groups):
        settings.setdefault("bias_correction", True)
    # ZeRO-3 reads this for the GPU's share of a step under `offload_optimizer.ratio`.
    vars(optimizer).setdefault("adam_w_mode", worker.defaults["decoupled_weight_decay"])
    return optimizer


def _take_over(configure: Function, engine: Any, client: Any) -> None:
    options = {} if switch.current is None else dict(switch.current.options)
    if client is None:
        options.update(engine.optimizer_params() or {})
    elif attach.ours(client) and attach.config_of(client).overlap:
        # The profile turns off the optimizer's own overlap, and ZeRO's takes its place.
        options["overlap"] = True
    route = Route(engine, _options.flag("overlap", options.get("overlap")))
    # DeepSpeed moves the gradients itself.
    options.update(NO_OVERLAP)
    with contextlib.ExitStack() as stack:
        if client is None:
            source = f"the config's {engine.optimizer_name()}"
            recipe = json_optimizer.read(engine.optimizer_name().lower(), options)
            kind = recipe.kind
            stack.enter_context(_BUILDS.replaced(lambda p: _prepared(recipe.build(p)), on=engine))
        else:
            source = "the caller's optimizer"
            if not attach.ours(client):
                source = f"the caller's {adoption.class_name(client)}"
                adoption.adopt(client, **options)
            kind = type(_prepared(client))
        with _accepted(engine, kind), route.applied():
            configure()

    worker = attach.ours(engine.basic_optimizer)
    assert worker is not None
    groups = worker.param_groups
    modes = sorted({"decoupled" if group["decoupled_weight_decay"] else "L2" for group in groups})
    voice.say(
        f"took over {source} as hostadam.{counterpart(worker)}, with {' and '.join(modes)} decay; "
        f"{route.describe()}"
    )
    notice.withdraw()


@table.wraps(
    _ENGINE, "DeepSpeedEngine._configure_optimizer", "to step ZeRO on hostadam", Feature.NAMES
)
def _configure_optimizer(
    original: Function, engine: Any, client: Any, parameters: Any, *args: Any, **kwargs: Any
) -> None:
    """The engine's config decides about each optimizer that is built here."""
    with suspended():
        client = client(parameters) if callable(client) else client
        _decide(lambda: original(engine, client, parameters, *args, **kwargs), engine, client)


def _decide(configure: Function, engine: Any, client: Any) -> None:
    is_named = client is None and json_optimizer.is_ours(engine.optimizer_name())
    is_ours = is_named or isinstance(client, Adam) or attach.within(client) is not None
    if not (is_ours or switch.current is not None):
        configure()
        return

    obstacle = _obstacle(engine)
    if obstacle and (inner := attach.within(client)) is not None:
        inner.move_out()
    elif obstacle and is_ours:
        raise ValueError(
            f"hostadam does not support DeepSpeed's {obstacle}; remove it from the config, or use "
            "DeepSpeed's own optimizer"
        )
    reason = f"it does not support {obstacle}" if obstacle else None
    if not is_ours:
        reason = reason or _why_left(engine, client)
    if reason is None:
        _take_over(configure, engine, client)
        return
    # Accelerate would have replaced an optimizer that was not ours with one that DeepSpeed accepts.
    with _any_class_offloads(engine) if is_ours else contextlib.nullcontext():
        configure()
    voice.say(f"left the optimizer to DeepSpeed, because {reason}")


@table.wraps(
    _ENGINE,
    "DeepSpeedEngine._is_supported_optimizer",
    "to accept HostAdam and HostAdamW",
    Feature.NAMES,
)
def _know_our_names(
    is_supported: Function, engine: Any, name: str, *args: Any, **kwargs: Any
) -> bool:
    return json_optimizer.is_ours(name) or is_supported(engine, name, *args, **kwargs)
