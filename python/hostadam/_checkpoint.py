"""Reading a state dict: ours, torch's or DeepSpeed's. docs/checkpoints.md describes the format."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hostadam import _core, _options, _state, _tensors
from hostadam._loans import Loans
from hostadam._options import Group

FORMAT_KEY = "hostadam_format"
FORMAT_VERSION = 1


@dataclass
class Loaded:
    """A checked state dict. Its `placements` have yet to be copied."""

    groups: list[Group] = field(default_factory=list)
    state: defaultdict[Any, Any] = field(default_factory=lambda: defaultdict(dict))
    placements: list[_state.Placement] = field(default_factory=list)
    loans: Loans = field(default_factory=Loans)

    def add(self, param: Tensor, saved: _state.State, live: Mapping[str, Any]) -> None:
        own_keys = {"step", *_state.ARRAY_DTYPES}
        state = self.state[param] = {k: v for k, v in saved.items() if k not in own_keys}
        if not saved:
            return
        state["step"] = _state.counter(saved["step"])
        for key in _state.array_keys(param, saved, amsgrad=True):
            if key not in saved:
                continue
            source = _state.source_of(saved, key)
            usable = source is not None and _state.is_usable(source, key, param)
            pooled = source is not None and _core.is_pooled(source.data_ptr())
            if usable and pooled and source is live.get(key):
                state[key] = source
            # Neither an inference tensor nor another hostadam optimizer's would show a later write.
            elif source is not None and usable and not pooled and not source.is_inference():
                self.loans.borrow(state, key, param, source)
            else:
                self.placements.append(_state.Placement(state, key, param, source))


def _check_version(saved: Group) -> None:
    version = saved.get(FORMAT_KEY, FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format {version!r}, but this hostadam reads formats up to "
            f"{FORMAT_VERSION}; upgrade hostadam"
        )


def _is_deepspeeds(saved: Group) -> bool:
    return "bias_correction" in saved and "maximize" not in saved


def _merged_group(saved: Group, live: Group, defaults: Group, force_decoupled: bool) -> Group:
    settings = {k: copy.deepcopy(v) for k, v in saved.items() if k not in ("params", FORMAT_KEY)}
    # A checkpoint without these keys was trained without them, whatever this optimizer was given.
    group = {**defaults, "amsgrad": False, "maximize": False, **settings}
    group.update(params=live["params"], capturable=False, differentiable=False)
    if "param_names" in live:
        group.setdefault("param_names", live["param_names"])
    if _is_deepspeeds(saved):
        group["amsgrad"] = False  # DeepSpeedCPUAdam has stored it and ignored it.
    # A scheduler may have rounded lr to just below zero before the save.
    lr = group["lr"]
    group = _options.normalized({**group, "lr": abs(_options.number("lr", lr))})
    group["lr"] = lr if isinstance(lr, Tensor) else _options.number("lr", lr)

    if force_decoupled and not group["decoupled_weight_decay"]:
        group["decoupled_weight_decay"] = True
        if group["weight_decay"] != 0:
            warnings.warn(
                "hostadam: the checkpoint used Adam's L2 decay, and AdamW continues with "
                "decoupled decay; load it into hostadam.Adam to keep the former",
                stacklevel=1,
            )
    return group


def _repair_fused_adam_steps(states: list[_state.State]) -> None:
    """FusedAdam advances only the counter of a group's last parameter, and uses it for them all."""
    steps = max((float(state["step"]) for state in states), default=0.0)
    for state in states:
        if float(state["step"]) == 0:
            state["step"].fill_(steps)


def read(
    state_dict: Mapping[str, Any],
    live_groups: list[Group],
    live_state: Mapping[Tensor, Any],
    defaults: Group,
    force_decoupled: bool,
) -> Loaded:
    """Checks all of `state_dict` against the optimizer, changing neither. Raises ValueError."""
    saved_groups, saved_state = state_dict.get("param_groups"), state_dict.get("state")
    if not isinstance(saved_groups, list | tuple) or not isinstance(saved_state, Mapping):
        raise ValueError(
            "an optimizer's state dict has a list 'param_groups' and a dict 'state'; "
            f"this one has the keys {list(state_dict)[:8]}"
        )
    if len(saved_groups) != len(live_groups):
        raise ValueError(
            f"loaded state dict has a different number of parameter groups: {len(saved_groups)}, "
            f"where the optimizer has {len(live_groups)}"
        )

    loaded = Loaded()
    unclaimed = dict(saved_state)
    for index, (saved, live) in enumerate(zip(saved_groups, live_groups, strict=True)):
        if not isinstance(saved, dict) or not isinstance(saved.get("params"), list | tuple):
            raise ValueError(f"saved parameter group {index} is not a dict with a list 'params'")
        _check_version(saved)
        if len(saved["params"]) != len(live["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {index} has {len(saved['params'])} parameters, "
                f"not {len(live['params'])}"
            )
        loaded.groups.append(_merged_group(saved, live, defaults, force_decoupled))

        for key, param in zip(saved["params"], live["params"], strict=True):
            if key not in unclaimed:
                continue
            entry = unclaimed.pop(key)
            try:
                _state.check(entry, param)
            except ValueError as error:
                name = _tensors.describe(live, index, param)
                raise ValueError(f"cannot load {name}: {error}") from None
            loaded.add(param, entry, live_state.get(param) or {})

        if _is_deepspeeds(saved) and "amsgrad" not in saved:
            states = (loaded.state.get(param, {}) for param in live["params"])
            _repair_fused_adam_steps([state for state in states if "step" in state])

    loaded.state.update(unclaimed)  # As in torch, state that belongs to no parameter is kept.
    return loaded
