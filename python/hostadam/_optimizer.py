"""The optimizer classes."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import (
    Optimizer,
    ParamsT,
)

from hostadam import (
    _checkpoint,
    _imports,
    _moments,
    _options,
    _stats,
)
from hostadam._hooks import hooked_on_demand
from hostadam._overlap import schedule, settings
from hostadam._runtime import Runtime
from hostadam._step import Copy

Scalar = float | Tensor

# For a framework function that works for an optimizer without being told which.
live_optimizers: "weakref.WeakSet[Adam]" = weakref.WeakSet()


class Adam(torch.optim.Adam):
    """torch.optim.Adam with its state in host RAM, for parameters on CUDA devices or the CPU.

    With t the parameter's own step count and g its gradient (negated if `maximize`)::

        w = w * (1 - lr * weight_decay)    # if decoupled_weight_decay
        g = g + weight_decay * w           # otherwise
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w = w - lr / (1 - beta1**t) * m / (sqrt(v / (1 - beta2**t)) + eps)

    `amsgrad` puts the largest v so far in the last line. All of it is done in fp32, for bf16 and
    fp16 parameters too. `foreach` and `fused` pick torch's kernels and change nothing here.

    Args:
        state_dtype: how the moments are stored: "float32", "bfloat16" or "int8". Also per group.
        seed: of the noise with which the last two formats round.
        num_threads: the most threads for the update; by default, this rank's share of the CPUs.
        max_grad_norm: clips the global norm within the update, leaving `.grad` as it is. A step
            whose norm is not finite is skipped with a warning.
        grad_norm_group: what the other ranks hold, unless all parameters are DTensors that span
            them: "replicated", or "world" or a process group whose ranks each hold another part.
    """

    _keeps_decay_mode = False

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        state_dtype: str | torch.dtype = "float32",
        seed: int = 0,
        num_threads: int | None = None,
        max_grad_norm: float | None = None,
        grad_norm_group: Any = None,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        if _moments.parse(state_dtype) != "float32":
            defaults["state_dtype"] = state_dtype
        if _options.seed(seed) != 0:
            defaults["seed"] = seed
        _imports.catch_up()
        self._runtime = Runtime(num_threads, max_grad_norm, grad_norm_group)
        Optimizer.__init__(self, params, _options.normalized(defaults))
        live_optimizers.add(self)

    @property
    def max_grad_norm(self) -> float | None:
        return self._runtime.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._runtime.max_grad_norm = value

    @property
    def grad_norm(self) -> float | None:
        """The last step's unscaled global norm before clipping; None without `max_grad_norm`."""
        return self._runtime.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many calls of `step` changed nothing because the gradients were not finite."""
        return self._runtime.skipped_steps

    @property
    def updated_elements(self) -> int:
        """How many element updates the kernel has done on this rank: proof that it is in use."""
        return self._runtime.updated_elements

    @property
    def _step_supports_amp_scaling(self) -> bool:  # type: ignore[override]
        # GradScaler refuses to unscale fp16 gradients, so the kernel does. For other dtypes it
        # must not: Lightning would then refuse to clip, and Accelerate miss skipped steps.
        return any(
            p.grad is not None and p.grad.dtype == torch.float16
            for group in self.param_groups
            for p in group["params"]
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            for name in ("max_grad_norm", "num_threads", "grad_norm_group"):
                # ZeroRedundancyOptimizer repeats the constructor's arguments in each group.
                if name in param_group and param_group[name] != getattr(self._runtime, name):
                    raise ValueError(f"{name} applies to the whole optimizer, not to one group")
            param_group.update(_options.normalized({**self.defaults, **param_group}))
        super().add_param_group(param_group)
        try:
            for param in param_group["params"]:
                _moments.check_shardable(param, _moments.of_group(param_group))
        except ValueError:
            self.param_groups.pop()
            raise

    def overlap(
        self,
        model: nn.Module | None,
        *,
        micro_batches: int | None = None,
        offload_gradients: bool = True,
        bytes_in_flight: int = settings.BYTES_IN_FLIGHT,
    ) -> None:
        """Hides the update behind the next forward, with the same results. None turns it off.

        Gradients move to the host during backward, `step()` returns at once, and each use of a
        weight waits for that weight. See docs/overlap.md.

        Args:
            model: as the loop calls it, with any DDP, FSDP2 or torch.compile wrapper.
            micro_batches: how many backward calls a step has at most. Each update then starts
                during the last one, which rules out clipping and loss scaling.
            offload_gradients: False leaves `.grad` in place, for a GradScaler or other readers.
            bytes_in_flight: the most gradient bytes that wait on the GPU for their copy.
        """
        runtime = self._runtime
        with runtime.exclusive(self.state):
            if model is None:
                runtime.replace_overlap(None)
                return
            clips = self.max_grad_norm is not None
            chosen = settings.checked(
                model, self.param_groups, clips, micro_batches, offload_gradients, bytes_in_flight
            )
            runtime.replace_overlap(
                lambda: schedule.Overlap(model, chosen, runtime.pool, self.param_groups, self.state)
            )

    def synchronize(self) -> None:
        """Waits for an overlapped update. Only readers that bypass torch or run on another thread
        need it."""
        with self._runtime.exclusive(self.state):
            self._runtime.synchronize()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if (overlap := self._runtime.overlap) is not None:
            overlap.check_none_early("zero_grad() came before step()")
        super().zero_grad(set_to_none)

    def stats(self) -> dict[str, Any]:
        """Host bytes by use, and the seconds of the last step by phase. See docs/memory.md."""
        engine, overlap = self._runtime.engine, self._runtime.overlap
        parked_bytes = 0 if overlap is None else overlap.parked_bytes
        return {
            "host_bytes": _stats.host_bytes(self.state, engine.staging_bytes, parked_bytes),
            "last_step_seconds": self._runtime.times.report(),
            "overlap": overlap and _stats.of_overlap(overlap.background, engine),
            "threads": engine.num_threads,
            "numa_node": self._runtime.pool.numa_node,
            "isa": engine.isa,
        }

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None, **folded: Any) -> Any:
        """Updates every parameter that has a gradient. No later use sees an old weight.

        ZeRO-3 passes `grad_scale` and `bf16_copy`, as it does to DeepSpeedCPUAdam.
        """
        return self._step(closure, **folded)

    def grad_scale_supported(self) -> bool:
        """ZeRO-3 asks before it passes `grad_scale`."""
        return True

    def copy_supported(self) -> bool:
        """ZeRO-3 asks before it passes `bf16_copy`."""
        return True

    @_disable_dynamo
    def _step(
        self,
        closure: Callable[[], Any] | None,
        grad_scale: float = 1.0,
        bf16_copy: tuple[Any, ...] | None = None,
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        copy = None if bf16_copy is None else Copy(*bf16_copy)
        # GradScaler sets these two attributes for the duration of the call.
        overflowed = bool(getattr(self, "found_inf", False))
        if (loss_scale := getattr(self, "grad_scale", None)) is not None and not overflowed:
            grad_scale /= float(loss_scale)
        self._runtime.step(self.param_groups, self.state, grad_scale, overflowed, copy)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in torch, the tensors are the live state, not copies."""
        with self._runtime.exclusive(self.state):
            self._runtime.check_savable()
            state_dict: dict[str, Any] = super().state_dict()
        _checkpoint.mark(state_dict.get("param_groups", []), self.param_groups)
        return state_dict

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads hostadam's, torch's or DeepSpeed's state onto the host. An error changes nothing.

        torch's own loader would cast the state to each parameter's dtype and device.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but is a {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            if (replacement := pre_hook(self, state_dict)) is not None:
                state_dict = replacement

        runtime = self._runtime
        with runtime.exclusive(self.state):
            if runtime.overlap is not None:
                runtime.overlap.drain()
            loaded = _checkpoint.read(
                state_dict,
                self.param_groups,
                self.state,
                self.defaults,
                self._keeps_decay_mode,
                runtime.int_steps,
            )
            runtime.adopt(loaded, self.param_groups, self.state)

        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        with self._runtime.exclusive(self.state):
            self._runtime.check_savable()
            return {**super().__getstate__(), "_runtime": self._runtime}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch's Adam would move `step` to the device of a group marked `fused`.
        Optimizer.__setstate__(self, state)
        self._runtime.borrow_unpickled(self.state)


class AdamW(Adam, torch.optim.AdamW):
    """torch.optim.AdamW with its state in host RAM. See `hostadam.Adam`."""

    _keeps_decay_mode = True

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: str | torch.dtype = "float32",
        seed: int = 0,
        num_threads: int | None = None,
        max_grad_norm: float | None = None,
        grad_norm_group: Any = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            state_dtype=state_dtype,
            seed=seed,
            num_threads=num_threads,
            max_grad_norm=max_grad_norm,
            grad_norm_group=grad_norm_group,
        )
