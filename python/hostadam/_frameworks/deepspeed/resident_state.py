"""Keeps the moments on the host when ZeRO loads them, or moves its own state between devices."""

from collections.abc import Container
from typing import Any

from torch import Tensor

from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.deepspeed.mixin import Mixin, overrides
from hostadam._frameworks.deepspeed.releases import STAGE_3
from hostadam._frameworks.patching import Function
from hostadam._optim import attach

_ZEROS_LIKE = table.uses("torch", "zeros_like", "to load ZeRO's moments on the host", Feature.ZERO)
_FUSED_ADAM = table.uses(
    "deepspeed.ops.adam.fused_adam", "FusedAdam", "to have ZeRO-3 offload its states", Feature.ZERO
)


def _on_the_host(zeros_like: Function, *args: Any, **kwargs: Any) -> Any:
    return zeros_like(*args, **{**kwargs, "device": "cpu"})


class ResidentState(Mixin):
    """The overrides that every engine on hostadam gets."""

    @overrides()
    def _load_universal_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed bypasses `load_state_dict`, and builds each moment as `zeros_like(master)`."""
        with _ZEROS_LIKE.wrapped(_on_the_host):
            return super()._load_universal_checkpoint(*args, **kwargs)

    @overrides()
    def offload_states(
        self, include: Container[Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Leaves out the moments, which `reload_states` would move to the GPU."""
        from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as Kind

        moving = [k for k in Kind if k != Kind.optim_states and (include is None or k in include)]
        attach.synchronize(self.optimizer)
        # ZeRO-3 accepts only this class.
        with _FUSED_ADAM.replaced(type(self.optimizer)):
            super().offload_states(moving, *args, **kwargs)


class GpuShare(Mixin):
    """The load of the masters that `offload_optimizer.ratio` leaves to torch's Adam on the GPU.

    ZeRO-3 loads their state through ours, and expects it back in fp32 and on the GPU.
    """

    def set_up(self) -> None:
        self._as_saved: dict[Tensor, Any] = {}
        self.optimizer.register_load_state_dict_pre_hook(self._set_aside)

    def _set_aside(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        state = dict(state_dict["state"])
        self._as_saved.clear()
        # The load itself reports a checkpoint whose groups do not fit.
        for saved, live in zip(state_dict["param_groups"], optimizer.param_groups, strict=False):
            for key, master in zip(saved["params"], live["params"], strict=False):
                if key in state and not master.is_cpu:
                    self._as_saved[master] = state.pop(key)
        return {**state_dict, "state": state}

    @overrides(STAGE_3)
    def _move_state_to_backup_optimizer(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.state.update(self._as_saved)
        self._as_saved.clear()
        super()._move_state_to_backup_optimizer(*args, **kwargs)
        for master, state in self.backup_optimizer.state.items():
            state.update({key: state[key].to(master.device) for key in ("exp_avg", "exp_avg_sq")})
