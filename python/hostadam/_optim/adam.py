"""The optimizer classes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from hostadam import _options
from hostadam._optim import pickles, registry
from hostadam._overlap import settings
from hostadam._overlap.executor import Overlap
from hostadam._state import checkpoint, loading, schema, store
from hostadam._step.request import PLAIN, CopyCallbacks, StepRequest
from hostadam._step.runner import Runner
from hostadam._torch import private
from hostadam._torch.hooks import hooked_on_demand

Scalar = float | Tensor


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
        weight_bits: how much of a bf16 weight's fp32 value is kept: 32, 24 or 16 bits, of which
            the host holds all but 16. Also per group.
        seed: of the noise with which the reduced formats of both options round.
        num_threads: the most threads for the update; by default, this rank's share of the CPUs.
        max_grad_norm: clips the global norm within the update, leaving `.grad` as it is. A step
            whose norm is not finite is skipped with a warning.
        grad_norm_group: what the other ranks hold, unless all parameters are DTensors that span
            them: "replicated", or "world" or a process group if each rank holds a different part.
        overlap: moves gradients to the host during backward, and hides the update behind the next
            forward. The loop needs no change. See docs/overlap.md.
        accumulation_dtype: how overlap keeps the sum of micro-batches: "float32" or "bfloat16".
        gpu_state_bytes: how much of each GPU may hold state, as a number or a size such as "20GiB".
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
        weight_bits: int = 32,
        seed: int = 0,
        num_threads: int | None = None,
        max_grad_norm: float | None = None,
        grad_norm_group: Any = None,
        overlap: bool = False,
        accumulation_dtype: str | torch.dtype = "float32",
        gpu_state_bytes: int | str = 0,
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
            **_options.unless_default(state_dtype=state_dtype, weight_bits=weight_bits, seed=seed),
        }
        self._runner = Runner(
            num_threads, max_grad_norm, grad_norm_group, accumulation_dtype, gpu_state_bytes
        )
        Optimizer.__init__(self, params, _options.normalized(defaults))
        self._register(_options.flag("overlap", overlap))

    def _register(self, overlaps: bool) -> None:
        registry.add(self)
        if overlaps:
            runner = self._runner
            runner.replace_executor(lambda: Overlap(runner, settings.Settings(is_optional=True)))

    @property
    def max_grad_norm(self) -> float | None:
        return self._runner.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._runner.set_max_grad_norm(value)

    @property
    def grad_norm_group(self) -> Any:
        return self._runner.grad_norm_group

    @grad_norm_group.setter
    def grad_norm_group(self, value: Any) -> None:
        self._runner.set_grad_norm_group(value)

    @property
    def grad_norm(self) -> float | None:
        """The last step's unscaled global norm before clipping; None without `max_grad_norm`."""
        return self._runner.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many calls of `step` changed nothing because the gradients were not finite."""
        return self._runner.skipped_steps

    @property
    def updated_elements(self) -> int:
        """How many element updates the kernel has done on this rank: proof that it is in use."""
        return self._runner.updated_elements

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
                if name in param_group and param_group[name] != getattr(self._runner, name):
                    raise ValueError(f"{name} applies to the whole optimizer, not to one group")
            param_group.update(_options.normalized({**self.defaults, **param_group}))
        super().add_param_group(param_group)
        try:
            precision = _options.Precision.of(param_group)
            for param in param_group["params"]:
                schema.check_suits(param, precision)
        except ValueError:
            self.param_groups.pop()
            raise
        self._runner.follow_groups()

    def overlap(
        self,
        model: nn.Module | bool | None = True,
        *,
        micro_batches: int | None = None,
        offload_gradients: bool = True,
        bytes_in_flight: int = settings.BYTES_IN_FLIGHT,
    ) -> None:
        """Turns overlap on with these options, or off if `model` is None or False.

        Gradients move to the host during backward, `step()` returns at once, and each use of a
        weight waits for that weight. See docs/overlap.md.

        Args:
            model: is optional. It is checked for this optimizer's parameters and for DDP.
            micro_batches: how many backward calls a step has at most. Each update then starts
                during the last one. That cannot be combined with clipping or loss scaling.
            offload_gradients: False leaves `.grad` on its device, and overlaps only the update.
            bytes_in_flight: the most gradient bytes that wait on the GPU for their copy.
        """
        runner = self._runner
        with runner.exclusive(self.state):
            if model is None or model is False:
                runner.replace_executor(None)
                return
            runner.profile.check("overlap")
            clips = self.max_grad_norm is not None
            chosen = settings.checked(
                model, self.param_groups, clips, micro_batches, offload_gradients, bytes_in_flight
            )
            runner.replace_executor(lambda: Overlap(runner, chosen))

    def synchronize(self) -> None:
        """Waits for an overlapped update. It is needed only to read weights past torch, or on
        another thread other than through `state_dict()`."""
        with self._runner.exclusive(self.state):
            self._runner.synchronize()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._runner.check_between_steps("zero_grad() came before step()")
        super().zero_grad(set_to_none)

    def stats(self) -> dict[str, Any]:
        """Returns host bytes by use, and the last step's seconds by phase. See docs/memory.md."""
        engine, executor = self._runner.engine, self._runner.executor
        host_bytes = store.host_bytes({**self.state, **executor.hidden_state()})
        host_bytes.update(gradients=executor.gradient_bytes, staging=engine.staging_bytes)
        return {
            "host_bytes": {**host_bytes, "total": sum(host_bytes.values())},
            "gpu_state_bytes": self._runner.gpu_state.nbytes(self.state),
            "last_step_seconds": self._runner.times.report(),
            "overlap": executor.stats(),
            "threads": engine.num_threads,
            "numa_node": self._runner.store.numa_node,
            "isa": engine.isa,
        }

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None, **deepspeed_keywords: Any) -> Any:
        """Updates every parameter that has a gradient. No later use sees an old weight.

        ZeRO-3 passes `grad_scale` and `bf16_copy`, as it does to DeepSpeedCPUAdam.
        """
        return self._step(closure, **deepspeed_keywords)

    def grad_scale_supported(self) -> bool:
        """ZeRO-3 asks before it passes `grad_scale`."""
        return True

    def copy_supported(self) -> bool:
        """ZeRO-3 asks before it passes `bf16_copy`."""
        return True

    @private.disable_dynamo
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

        # GradScaler sets these two attributes for the duration of the call.
        overflowed = bool(getattr(self, "found_inf", False))
        if (loss_scale := getattr(self, "grad_scale", None)) is not None and not overflowed:
            grad_scale /= float(loss_scale)
        request = PLAIN
        if grad_scale != 1.0 or overflowed or bf16_copy is not None:
            callbacks = None if bf16_copy is None else CopyCallbacks(*bf16_copy)
            request = StepRequest(grad_scale, overflowed, callbacks)
        self._runner.step(self.param_groups, self.state, request)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in torch, the tensors have the live state's memory, and are not copies."""
        with self._runner.exclusive(self.state):
            state = self._runner.savable(self.state)
            # torch reads `self.state`, and a shallow copy can have another.
            source = self if state is self.state else copy.copy(self)
            if source is not self:
                vars(source)["state"] = state
            state_dict: dict[str, Any] = super(Adam, source).state_dict()
            if isinstance(state_dict.get("state"), dict):
                state_dict["state"] = checkpoint.exported(state_dict["state"])
        checkpoint.mark(state_dict.get("param_groups", []), self.param_groups)
        return state_dict

    @private.disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies hostadam's, torch's or DeepSpeed's state to the host. An error changes nothing.

        torch's own loader would cast the state to each parameter's dtype and device.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but is a {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in private.load_pre_hooks(self):
            if (replacement := pre_hook(self, state_dict)) is not None:
                state_dict = replacement
        groups = self.param_groups
        self._runner.load(
            lambda: checkpoint.read(state_dict, groups, self.defaults, self._keeps_decay_mode),
            groups,
            self.state,
        )
        for post_hook in private.load_post_hooks(self):
            post_hook(self)

    def __copy__(self) -> "Adam":
        """As in torch, a shallow copy shares the groups and the state."""
        twin = type(self).__new__(type(self))
        vars(twin).update({key: value for key, value in vars(self).items() if key != "step"})
        # The runner refers to the original weakly.
        vars(twin)["_original"] = self
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adam":
        """`__setstate__` copies the arrays into the pool, so they are not copied here as well."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        pickled = self.__getstate__()
        for param in (param for group in self.param_groups for param in group["params"]):
            arrays = store.host_arrays(pickled["state"].get(param)).values()
            memo.update({id(array): array for array in arrays})
        twin.__setstate__(copy.deepcopy(pickled, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        with self._runner.exclusive(self.state):
            return {
                **super().__getstate__(),
                "state": defaultdict(dict, checkpoint.exported(self._runner.savable(self.state))),
                "hostadam_settings": self._runner.settings(),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickles.migrated(state)
        saved_settings = state.pop("hostadam_settings", None)
        # torch's Adam would move `step` to the device of a group marked `fused`.
        Optimizer.__setstate__(self, state)
        if saved_settings is not None:
            self._runner = Runner.from_settings(saved_settings)
            self._register(saved_settings["overlap"])
            if self._runner.gpu_state.budget:
                saved, self.state = Optimizer.state_dict(self), defaultdict(dict)
                self.load_state_dict(saved)
            elif self.state:
                loading.move_into_pool(
                    self.param_groups, self.state, self._runner.store, self._runner.profile
                )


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
        weight_bits: int = 32,
        seed: int = 0,
        num_threads: int | None = None,
        max_grad_norm: float | None = None,
        grad_norm_group: Any = None,
        overlap: bool = False,
        accumulation_dtype: str | torch.dtype = "float32",
        gpu_state_bytes: int | str = 0,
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
            weight_bits=weight_bits,
            seed=seed,
            num_threads=num_threads,
            max_grad_norm=max_grad_norm,
            grad_norm_group=grad_norm_group,
            overlap=overlap,
            accumulation_dtype=accumulation_dtype,
            gpu_state_bytes=gpu_state_bytes,
        )
