"""The one switch of the takeover, and which of the table's features it and the optimizers need."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hostadam import _config
from hostadam._config import Config
from hostadam._features import Feature
from hostadam._frameworks import overlap_patches, table
from hostadam._optim import attach


class Takeover(NamedTuple):
    """The takeover's checked options, and whether it goes beyond DeepSpeed's engines."""

    options: dict[str, Any]
    is_for_every_adam: bool


# It is None while the takeover is off.
current: Takeover | None = None


def options_for_every_adam() -> dict[str, Any] | None:
    return current.options if current is not None and current.is_for_every_adam else None


def _features_of(config: Config) -> set[Feature]:
    needs = {Feature.OFFLOAD: config.may_offload_gradients, Feature.OVERLAP: config.overlap}
    return {Feature.OPTIMIZER, *(feature for feature, is_needed in needs.items() if is_needed)}


def require(*features: Feature) -> None:
    """Turns these features on, beside those that are."""
    if new := set(features) - table.features_on():
        table.switch(new | table.features_on())
        if new & {Feature.OFFLOAD, Feature.OVERLAP}:
            overlap_patches.find_what_came_before()


def _keep_what_is_needed() -> None:
    needed = set() if current is None else {Feature.TAKEOVER}
    for optimizer in attach.live_optimizers():
        needed |= _features_of(attach.config_of(optimizer))
        needed |= {Feature.OVERLAP} if attach.overlaps_segments(optimizer) else set()
        needed |= {Feature.TAKEN_OVER} if isinstance(optimizer, attach.Inner) else set()
    attach.GUARD.wait_and_rest()
    table.switch(needed & table.features_on())


def follow(config: Config, is_new: bool) -> None:
    """Takes notice of a new optimizer's options, or of a change to an older one's."""
    require(*_features_of(config))
    if not is_new:
        _keep_what_is_needed()


def turn_on(options: Mapping[str, Any], is_for_every_adam: bool) -> None:
    """A script that asks for DeepSpeed's engines adds to a wider takeover, and does not end it."""
    global current
    parsed = _config.parse(options)
    if not is_for_every_adam and (wider := options_for_every_adam()) is not None:
        parsed, is_for_every_adam = {**wider, **parsed}, True
    current = Takeover(parsed, is_for_every_adam)
    require(Feature.TAKEOVER)


def enable(**options: Any) -> None:
    """From now on, each Adam or AdamW that this process builds runs on hostadam.

    That covers the classes of torch, bitsandbytes, torchao and apex, whether a script or a trainer
    builds them, and DeepSpeed with `offload_optimizer`. Each optimizer logs one line: what was
    taken over, or why it was left alone.

    Args:
        options: the arguments that `hostadam.AdamW` has beyond torch's, such as `state_dtype`.
    """
    turn_on(options, is_for_every_adam=True)


def disable() -> None:
    """Ends the takeover, and removes each patch that no optimizer of hostadam's still needs."""
    global current
    current = None
    _keep_what_is_needed()
