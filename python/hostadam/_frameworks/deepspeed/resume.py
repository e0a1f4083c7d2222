"""Puts the moments that ZeRO loads where the optimizer that steps them needs them."""

from typing import Any

import torch
from torch import Tensor

from hostadam._frameworks.patching import Function, around, wrapped
from hostadam._optim.adam import Adam


def _on_the_host(zeros_like: Function, *args: Any, **kwargs: Any) -> Any:
    return zeros_like(*args, **{**kwargs, "device": "cpu"})


def _keep_the_gpus_share(zero: Any, optimizer: Adam) -> None:
    """With `offload_optimizer.ratio` below 1, a torch optimizer steps the masters that are on the
    GPU. ZeRO-3 loads their state through ours, and expects it back in fp32 and on the GPU."""
    as_saved: dict[Tensor, Any] = {}

    def set_aside(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        state = dict(state_dict["state"])
        as_saved.clear()
        # The load itself reports a checkpoint whose groups do not fit.
        for saved, live in zip(state_dict["param_groups"], optimizer.param_groups, strict=False):
            for key, master in zip(saved["params"], live["params"], strict=False):
                if key in state and not master.is_cpu:
                    as_saved[master] = state.pop(key)
        return {**state_dict, "state": state}

    optimizer.register_load_state_dict_pre_hook(set_aside)

    @around(zero, "_move_state_to_backup_optimizer")
    def onto_the_gpu(hand_over: Function) -> None:
        optimizer.state.update(as_saved)
        as_saved.clear()
        hand_over()
        for master, state in zero.backup_optimizer.state.items():
            state.update({key: state[key].to(master.device) for key in ("exp_avg", "exp_avg_sq")})


def place_loaded_state(zero: Any, optimizer: Adam) -> None:
    @around(zero, "_load_universal_checkpoint")
    def build_on_the_host(load: Function, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed bypasses `load_state_dict`, and builds each moment as `zeros_like(master)`."""
        with wrapped(torch, "zeros_like", _on_the_host):
            return load(*args, **kwargs)

    if hasattr(zero, "backup_optimizer") and hasattr(zero, "_move_state_to_backup_optimizer"):
        _keep_the_gpus_share(zero, optimizer)
