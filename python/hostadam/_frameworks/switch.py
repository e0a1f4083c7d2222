"""`hostadam.enable()` and `hostadam.disable()`."""

from collections.abc import Mapping
from typing import Any

from hostadam._frameworks import options as optimizer_options
from hostadam._frameworks import takeover
from hostadam._frameworks.deepspeed import takeover as deepspeed_takeover


def enable(**options: Any) -> None:
    """From now on, each Adam or AdamW that this process builds runs on hostadam.

    That covers the classes of torch, bitsandbytes, torchao and apex, whether a script or a trainer
    builds them, and DeepSpeed with `offload_optimizer`. Each optimizer logs one line: what was
    taken over, or why it was left alone.

    Args:
        options: the arguments that `hostadam.AdamW` has beyond torch's, such as `state_dtype`.
    """
    with takeover.suspended():
        optimizer_options.check(options)
    enable_unchecked(options)


def enable_unchecked(options: Mapping[str, Any]) -> None:
    """`hostadam run` has checked its options, which takes over a second in a new process."""
    takeover.switch(options)
    deepspeed_takeover.enable(**options)


def disable() -> None:
    """Undoes `enable` for the optimizers that are built from now on."""
    takeover.switch(None)
    deepspeed_takeover.disable()
