"""Reads the `optimizer` block of DeepSpeed's JSON as DeepSpeed does, with hostadam's keys too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hostadam import _options
from hostadam._optim.adam import Adam, AdamW
from hostadam._optim.deepspeed_classes import DeepSpeedCPUAdam

DEEPSPEEDS_NAMES = ("adam", "adamw")
_TORCH_ADAMW_DECAY = 0.01


class Recipe(NamedTuple):
    """A class of ours and its arguments."""

    kind: type[Adam]
    arguments: dict[str, Any]
    bias_correction: bool

    def build(self, parameters: Any) -> Adam:
        optimizer = self.kind(parameters, **self.arguments)
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.setdefault("bias_correction", self.bias_correction)
        return optimizer


def is_ours(name: str | None) -> bool:
    return str(name).lower() in ("hostadam", "hostadamw")


def read(name: str, params: Mapping[str, Any]) -> Recipe:
    """`name` is in lower case. Renaming Adam to HostAdam, or AdamW to HostAdamW, changes nothing:
    decay is decoupled unless `adam_w_mode` is false, and there is none by default."""
    arguments = dict(params)

    def take(key: str, default: bool) -> bool:
        return _options.flag(key, arguments.pop(key, default))

    decoupled = take("decoupled_weight_decay", take("adam_w_mode", True)) or name.endswith("w")
    bias_correction, torch_adam = take("bias_correction", True), take("torch_adam", False)
    # This key has an effect only on 16-bit parameters, and DeepSpeed steps fp32 masters.
    take("fp32_optimizer_states", True)
    arguments.setdefault("weight_decay", _TORCH_ADAMW_DECAY if torch_adam and decoupled else 0)
    if is_ours(name) or torch_adam:
        return Recipe(AdamW if decoupled else Adam, arguments, bias_correction)
    arguments.update(adamw_mode=decoupled, bias_correction=bias_correction)
    return Recipe(DeepSpeedCPUAdam, arguments, bias_correction)
