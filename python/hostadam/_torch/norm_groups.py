"""The `grad_norm_group` setting, which says what the other ranks hold."""

from typing import Any

import torch.distributed as dist

from hostadam._torch import private

_NAMES = ("world", "replicated")


def parse(name: str, value: Any) -> Any:
    if isinstance(value, str) and value.lower() in _NAMES:
        return value.lower()
    if value is None or isinstance(value, dist.ProcessGroup):
        return value
    raise ValueError(f"{name} must be a process group, 'world' or 'replicated', but is {value!r}")


def described(setting: Any) -> Any:
    """A process group cannot be pickled, so a copy of the optimizer gets its name and ranks."""
    if not isinstance(setting, dist.ProcessGroup):
        return setting
    return {"name": setting.group_name, "ranks": dist.get_process_group_ranks(setting)}


def process_group(setting: Any) -> Any:
    """Returns the group whose ranks add up the norm."""
    if setting is None or setting in _NAMES:
        return dist.group.WORLD
    if not isinstance(setting, dict):
        return setting
    ranks = setting["ranks"]
    found = [g for g in private.process_groups() if dist.get_process_group_ranks(g) == ranks]
    if not found:
        raise ValueError(
            f"hostadam: the optimizer was pickled with a grad_norm_group of the ranks {ranks}, and "
            "this process has no such group; set its grad_norm_group"
        )
    return next((group for group in found if group.group_name == setting["name"]), found[0])
