"""Reading a state dict: ours or another library's. docs/checkpoints.md describes the format."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _options
from hostadam._options import PRECISION_KEYS, Group, Precision
from hostadam._state import foreign, schema, snapshots
from hostadam._state.schema import FORMAT_KEY, PLACEMENT_KEY, State
from hostadam._torch import layouts

_DECAY_MODE = "decoupled_weight_decay"


class SavedEntry(NamedTuple):
    """One parameter's state in a state dict, which has been checked."""

    param: Tensor
    entry: State
    # This replaces the entry's `step`, where the optimizer that saved it did not count it.
    steps: int | None = None
    # For moments in another library's format, this returns them as floats with torch's keys.
    decode: Callable[[], State] | None = None
    # The tensors that the program has added to the entry go to this device, as in torch's load.
    device: torch.device | None = None


class Checkpoint(NamedTuple):
    """A checked state dict. Its entries are still the caller's."""

    groups: list[Group]
    entries: list[SavedEntry]
    # As in torch, state that belongs to no parameter is kept.
    unclaimed: dict[Any, Any]
    # These are the positions of the parameters whose state was on a GPU, if they were recorded.
    gpu_state: list[int] | None = None


def exported_entry(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {key: snapshots.exported(value) for key, value in entry.items()}


def exported(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns the state for someone else to keep. Its tensors have the live state's memory."""
    return {owner: exported_entry(entry) for owner, entry in state.items()}


def mark(saved_groups: list[Group], live_groups: list[Group], gpu_state: list[int] | None) -> None:
    """Writes the format into each group, since frameworks drop unknown keys at the top level."""
    if gpu_state is not None and saved_groups:
        saved_groups[0][PLACEMENT_KEY] = gpu_state
    for saved, live in zip(saved_groups, live_groups, strict=False):
        saved[FORMAT_KEY] = schema.checkpoint_format(live)


def _recorded_gpu_state(saved_groups: Any) -> list[int] | None:
    first = next(iter(saved_groups), None)
    found = first.get(PLACEMENT_KEY) if isinstance(first, dict) else None
    if found is None or (isinstance(found, list) and all(type(i) is int and i >= 0 for i in found)):
        return found
    raise ValueError(f"the saved {PLACEMENT_KEY} must be a list of positions, but is {found!r}")


def _check_keys(keys: list[Any], params: list[Tensor], saved_state: Mapping[Any, Any]) -> None:
    """A key that finds no state would silently start its parameter afresh."""
    owners: dict[Any, Tensor] = {}
    for key, param in zip(keys, params, strict=True):
        if not isinstance(key, int | str):
            raise ValueError(f"a saved group lists {key!r}, not a parameter's number or name")
        if owners.setdefault(key, param) is not param:
            raise ValueError(f"a saved group lists parameter {key!r} twice")
        if key not in saved_state and str(key) in saved_state:
            raise ValueError(
                f"the saved state has the key {str(key)!r} for parameter {key!r}, as if it had "
                "been through JSON"
            )


def _is_deepspeeds(saved: Group) -> bool:
    return "bias_correction" in saved and "maximize" not in saved


def _merged_group(saved: Group, live: Group, defaults: Group, keep_decay_mode: bool) -> Group:
    not_settings = "params", FORMAT_KEY, PLACEMENT_KEY
    settings = {k: copy.deepcopy(v) for k, v in saved.items() if k not in not_settings}
    if missing := [key for key in ("lr", "betas") if key not in saved]:
        raise ValueError(f"a saved parameter group lacks {' and '.join(missing)}")
    names = saved.get("param_names", [])
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"the saved param_names must be a list of strings, but are {names!r}")
    mode = live[_DECAY_MODE]
    # A checkpoint without these keys was trained without them, whatever this optimizer was given.
    group = {**defaults, "amsgrad": False, "maximize": False, _DECAY_MODE: mode, **settings}
    group.update(params=live["params"], capturable=False, differentiable=False)
    # The format is this optimizer's choice, and the state is converted to it.
    group = {key: value for key, value in group.items() if key not in PRECISION_KEYS}
    group.update({key: live[key] for key in PRECISION_KEYS if key in live})
    if "param_names" in live:
        group.setdefault("param_names", live["param_names"])
    if _is_deepspeeds(saved):
        group["amsgrad"] = False  # DeepSpeedCPUAdam has stored it and ignored it.
    # A scheduler may have rounded lr to just below zero before the save.
    lr = group["lr"]
    group = _options.normalized({**group, "lr": abs(_options.number("lr", lr))})
    group["lr"] = lr if isinstance(lr, Tensor) else _options.number("lr", lr)

    if keep_decay_mode and group[_DECAY_MODE] != mode:
        group[_DECAY_MODE] = mode
        if group["weight_decay"] != 0:
            was, now = ("L2", "decoupled") if mode else ("decoupled", "L2")
            warnings.warn(
                f"hostadam: the checkpoint used {was} decay, and this optimizer continues with "
                f"{now} decay; load it into hostadam.Adam to keep the former",
                stacklevel=1,
            )
    return group


def _with_fused_adams_steps(saved: list[SavedEntry]) -> list[SavedEntry]:
    """FusedAdam counts each step only for the group's last parameter with a gradient.
    ZeRO-3 steps its partitions one by one, so there no counter is left at zero."""
    counts = [int(_options.number("step", s.entry["step"])) for s in saved if "step" in s.entry]
    if 0 not in counts:
        return saved
    return [s._replace(steps=sum(counts)) if "step" in s.entry else s for s in saved]


def read(
    state_dict: Mapping[str, Any],
    live_groups: list[Group],
    defaults: Group,
    keep_decay_mode: bool,
) -> Checkpoint:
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

    checkpoint = Checkpoint([], [], dict(saved_state), _recorded_gpu_state(saved_groups))
    # All of bitsandbytes' Adams decay in the decoupled way, and their groups do not say so.
    implied = {_DECAY_MODE: True} if any(map(foreign.is_bitsandbytes, saved_state.values())) else {}
    for index, (saved, live) in enumerate(zip(saved_groups, live_groups, strict=True)):
        if not isinstance(saved, dict) or not isinstance(saved.get("params"), list | tuple):
            raise ValueError(f"saved parameter group {index} is not a dict with a list 'params'")
        schema.check_format(saved.get(FORMAT_KEY, 1))
        if len(saved["params"]) != len(live["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {index} has {len(saved['params'])} parameters, "
                f"not {len(live['params'])}"
            )
        _check_keys(saved["params"], live["params"], saved_state)
        checkpoint.groups.append(_merged_group(implied | saved, live, defaults, keep_decay_mode))

        found, precision = [], Precision.of(live)
        for key, param in zip(saved["params"], live["params"], strict=True):
            if key not in checkpoint.unclaimed:
                continue
            try:
                schema.check_suits(param, precision)
                entry, steps, decode = foreign.checked(checkpoint.unclaimed.pop(key), saved, param)
            except ValueError as error:
                name = layouts.describe(live, index, param)
                raise ValueError(f"cannot load {name}: {error}") from None
            found.append(SavedEntry(param, entry, steps, decode, param.device))
        is_fused_adams = _is_deepspeeds(saved) and "amsgrad" not in saved
        checkpoint.entries.extend(_with_fused_adams_steps(found) if is_fused_adams else found)
    return checkpoint
