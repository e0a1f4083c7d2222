"""The switch behind `hostadam.deepspeed.enable()`. It does not import DeepSpeed."""

from typing import Any

enabled = False
# These are keyword-only arguments of `hostadam.Adam`.
options: dict[str, Any] = {}


def enable(**optimizer_options: Any) -> None:
    """From now on hostadam steps each engine that offloads Adam.

    An option that DeepSpeed rules out raises only when such an engine is built.
    """
    global enabled, options
    enabled, options = True, optimizer_options


def disable() -> None:
    global enabled, options
    enabled, options = False, {}
