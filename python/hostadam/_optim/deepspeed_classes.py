"""Classes with the arguments of DeepSpeed's two Adam classes. Neither imports deepspeed."""

from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import ParamsT

from hostadam import _options
from hostadam._optim.adam import Adam
from hostadam._state.profile import Profile
from hostadam._torch.hooks import hooked_on_demand


class _DeepSpeedAdam(Adam):
    """The behaviour that DeepSpeed's two classes share."""

    _keeps_decay_mode = True
    # Neither of DeepSpeed's classes unscales gradients for a GradScaler.
    _step_supports_amp_scaling = False

    def _start(self, params: ParamsT, bias_correction: bool, decoupled: bool, **rest: Any) -> None:
        super().__init__(params, decoupled_weight_decay=decoupled, **rest)
        self._runner.residence.set_profile(Profile(int_steps=True), self.param_groups)
        self.defaults["bias_correction"] = _options.flag("bias_correction", bias_correction)
        for group in self.param_groups:
            group.setdefault("bias_correction", self.defaults["bias_correction"])

    @property
    def adam_w_mode(self) -> bool:
        return bool(self.defaults["decoupled_weight_decay"])

    @adam_w_mode.setter
    def adam_w_mode(self, value: bool) -> None:
        for settings in (self.defaults, *self.param_groups):
            settings["decoupled_weight_decay"] = _options.flag("adam_w_mode", value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if _options.flag("amsgrad", {**self.defaults, **param_group}["amsgrad"]):
            raise RuntimeError(
                f"{type(self).__name__} does not support the AMSGrad variant; "
                "hostadam.Adam and hostadam.AdamW do"
            )
        super().add_param_group(param_group)


class FusedAdam(_DeepSpeedAdam):
    """A deepspeed.ops.adam.FusedAdam with its state in host RAM, in fp32.

    `extras` are the keyword-only arguments of `hostadam.Adam`, such as `state_dtype`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **extras: Any,
    ) -> None:
        self._start(
            params, bias_correction, adam_w_mode,
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, **extras,
        )  # fmt: skip
        self.set_grad_none = set_grad_none

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    @hooked_on_demand
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: None = None,
    ) -> Any:
        if any(old is not None for old in (grads, output_params, scale, grad_norms, grad_scaler)):
            raise RuntimeError("FusedAdam.step() takes a closure and nothing else")
        return self._step(closure)


class DeepSpeedCPUAdam(_DeepSpeedAdam):
    """A deepspeed.ops.adam.DeepSpeedCPUAdam with nothing to compile, also for GPU parameters.

    `extras` are the keyword-only arguments of `hostadam.Adam`, such as `state_dtype`.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        **extras: Any,
    ) -> None:
        self._start(
            model_params, bias_correction, adamw_mode,
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, **extras,
        )  # fmt: skip
        self.fp32_optimizer_states = _options.flag("fp32_optimizer_states", fp32_optimizer_states)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "fp32_optimizer_states": self.fp32_optimizer_states}

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None, grad_scale: float = 1.0) -> Any:
        # This waits for the step, since ZeRO first swaps the parameters for fp32 ones.
        if not self.fp32_optimizer_states:
            for group in self.param_groups:
                if group["params"] and all(p.dtype.itemsize == 2 for p in group["params"]):
                    group.setdefault("state_dtype", "bfloat16")
        return self._step(closure, grad_scale)

    def grad_scale_supported(self) -> bool:
        return True

    def copy_supported(self) -> bool:
        """DeepSpeed's callers ask this before they pass `bf16_copy` to `step`."""
        return False
