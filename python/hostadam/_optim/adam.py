"""The optimizer classes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from hostadam import _config, _features, _options
from hostadam._config import Config
from hostadam._features import Feature
from hostadam._optim import pickles, registry
from hostadam._options import AUTO
from hostadam._state import checkpoint, schema, store
from hostadam._step.request import PLAIN, StepRequest
from hostadam._step.residence import UNDER_FSDP1
from hostadam._step.runner import Runner
from hostadam._torch import private, shards
from hostadam._torch.hooks import hooked_on_demand, load_with_hooks

Scalar = float | Tensor
OVERLAP_OPTIONS = ("offload_gradients", "bytes_in_flight", "accumulation_dtype")


def check_overlap_options(options: Mapping[str, Any]) -> None:
    if others := options.keys() - set(OVERLAP_OPTIONS):
        raise TypeError(f"overlap() takes {', '.join(OVERLAP_OPTIONS)}, but not {min(others)}")
    _config.parse(options)


def _check_for_overlap(model: Any, params: list[Tensor]) -> None:
    if any(map(shards.is_fsdp1, params)):
        raise ValueError(UNDER_FSDP1)
    if model is True:
        return
    if not isinstance(model, nn.Module):
        raise TypeError(f"overlap() takes the model, or None, but got a {type(model).__name__}")
    if any(hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in model.parameters()):
        raise ValueError(
            "hostadam: under DeepSpeed, overlap with hostadam.deepspeed.enable(overlap=True)"
        )
    if params and set(map(id, params)).isdisjoint(map(id, model.parameters())):
        raise ValueError("the model given to overlap() has none of this optimizer's parameters")


@_config.shows_the_options
class Adam(torch.optim.Adam):
    """A torch.optim.Adam with its state in host RAM, for parameters on CUDA devices or the CPU.

    With t the parameter's own step count and g its gradient (negated if `maximize`)::

        w = w * (1 - lr * weight_decay)    # if decoupled_weight_decay
        g = g + weight_decay * w           # otherwise
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w = w - lr / (1 - beta1**t) * m / (sqrt(v / (1 - beta2**t)) + eps)

    `amsgrad` puts the largest v so far in the last line. All of it is done in fp32, for bf16 and
    fp16 parameters too. `foreach` and `fused` pick torch's kernels and change nothing here.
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
        **options: Any,
    ) -> None:
        config = Config().with_options(options)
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
            **config.changes(*_options.GROUP_OPTIONS),
        }
        self._runner = Runner(config)
        Optimizer.__init__(self, params, _options.normalized(defaults))
        registry.add(self)

    def _configure(self, **options: Any) -> None:
        self._runner.residence.configure(self._runner.config.with_options(options))

    @property
    def max_grad_norm(self) -> float | None:
        return self._runner.config.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._configure(max_grad_norm=value)

    @property
    def grad_norm_group(self) -> Any:
        return self._runner.config.grad_norm_group

    @grad_norm_group.setter
    def grad_norm_group(self, value: Any) -> None:
        self._configure(grad_norm_group=value)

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
            p.grad is not None
            and p.grad.dtype == torch.float16
            and not (Feature.UNSCALING in _features.unavailable and shards.is_sharded(p))
            for group in self.param_groups
            for p in group["params"]
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            for name in ("max_grad_norm", "num_threads", "grad_norm_group"):
                # ZeroRedundancyOptimizer repeats the constructor's arguments in each group.
                if name in param_group and param_group[name] != getattr(self._runner.config, name):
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
        # The constructor's groups are followed together, once they are all there.
        if self._runner.is_registered:
            self._runner.residence.follow(self.param_groups, self.state)

    def overlap(self, model: nn.Module | bool | None = True, **options: Any) -> None:
        """Turns overlap on, or off if `model` is None or False.

        `step()` then returns at once, and each use of a weight waits for that weight. See
        docs/overlap.md.

        Args:
            model: is optional, and is checked for this optimizer's parameters.
            options: `offload_gradients`, `bytes_in_flight` and `accumulation_dtype`. One that is
                left out stays as it is.
        """
        check_overlap_options(options)
        with self._runner.exclusive(self.state):
            if model is None or model is False:
                leaves = self._runner.config.may_offload_gradients
                self._configure(overlap=False, offload_gradients=AUTO if leaves else False)
            else:
                _check_for_overlap(model, [p for g in self.param_groups for p in g["params"]])
                self._configure(overlap=True, **options)
            registry.note_change(self)

    def synchronize(self) -> None:
        """Waits for an overlapped update. It is needed only to use a raw address of a weight."""
        with self._runner.exclusive(self.state):
            self._runner.synchronize()

    def stats(self) -> dict[str, Any]:
        """Returns host bytes by use, and the last step's seconds by phase. See docs/memory.md."""
        workers, residence = self._runner.workers, self._runner.residence
        engine, background = workers.engine, workers.background
        host_bytes = store.host_bytes(self.state)
        host_bytes["gradients"] = residence.gradients.host_bytes
        host_bytes["staging"] = engine.staging_bytes
        kept = filter(residence.placer.keeps_state_on_the_gpu, self.state)
        overlap = None
        config = residence.config
        is_in_use = config.overlap or config.offloads_gradients or host_bytes["gradients"]
        if background is not None and (is_in_use or self._runner.overlaps_segments):
            overlap = {
                "background_seconds": engine.background_seconds.update,
                "seconds_waited_for_weights": background.seconds_for_weights,
                "seconds_waited_for_gradients": background.seconds_for_gradients,
                "peak_bytes_in_flight": background.peak_bytes_in_flight,
            }
        return {
            "host_bytes": {**host_bytes, "total": sum(host_bytes.values())},
            "gpu_state_bytes": sum(
                a.nbytes for p in kept for a in store.arrays_of(self.state[p]).values()
            ),
            "last_step_seconds": self._runner.times.report(),
            "grad_norm": self.grad_norm,
            "skipped_steps": self.skipped_steps,
            "overlap": overlap,
            "threads": engine.num_threads,
            "numa_node": workers.store.numa_node,
            "isa": engine.isa,
        }

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. No later use sees an old weight."""
        return self._step(closure)

    @private.disable_dynamo
    def _step(self, closure: Callable[[], Any] | None, grad_scale: float = 1.0) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        # GradScaler sets these two attributes for the duration of the call.
        overflowed = bool(getattr(self, "found_inf", False))
        if (loss_scale := getattr(self, "grad_scale", None)) is not None and not overflowed:
            grad_scale /= float(loss_scale)
        request = StepRequest(grad_scale, overflowed) if grad_scale != 1.0 or overflowed else PLAIN
        self._runner.step(self.param_groups, self.state, request)
        for listener in registry.after_each_step:
            listener(self)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in torch, the tensors have the live state's memory, and are not copies."""
        with self._runner.exclusive(self.state):
            gpu_state = self._runner.prepare_to_save()
            state_dict: dict[str, Any] = super().state_dict()
            if isinstance(state_dict.get("state"), dict):
                state_dict["state"] = checkpoint.exported(state_dict["state"])
        checkpoint.mark(state_dict.get("param_groups", []), self.param_groups, gpu_state)
        return state_dict

    @private.disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies hostadam's, torch's or DeepSpeed's state to the host. An error changes nothing.

        torch's own loader would cast the state to each parameter's dtype and device.
        """
        load_with_hooks(self, state_dict, self._load)

    def _load(self, state_dict: dict[str, Any]) -> None:
        groups = self.param_groups
        self._runner.load(
            lambda: checkpoint.read(state_dict, groups, self.defaults, self._keeps_decay_mode),
            groups,
            self.state,
        )

    def __copy__(self) -> "Adam":
        """As in torch, a shallow copy shares the groups and the state."""
        twin = type(self).__new__(type(self))
        vars(twin).update({key: value for key, value in vars(self).items() if key != "step"})
        # The registry refers to the original weakly.
        vars(twin)["_original"] = self
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adam":
        """`__setstate__` copies the arrays into the store, so they are not copied here as well."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        pickled = self.__getstate__()
        for param in (param for group in self.param_groups for param in group["params"]):
            arrays = store.arrays_of(pickled["state"].get(param)).values()
            memo.update({id(array): array for array in arrays})
        twin.__setstate__(copy.deepcopy(pickled, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        with self._runner.exclusive(self.state):
            gpu_state = self._runner.prepare_to_save()
            pickles.keep_until_spawned(exported := checkpoint.exported(self.state))
            return {
                **super().__getstate__(),
                "state": defaultdict(dict, exported),
                "hostadam_settings": pickles.settings_of(self._runner, gpu_state),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickles.migrated(state)
        settings = state.pop("hostadam_settings", None)
        # torch's Adam would move `step` to the device of a group marked `fused`.
        Optimizer.__setstate__(self, state)
        if settings is not None:
            self._runner = pickles.runner_for(settings, self.param_groups, self.state)
            registry.add(self)


@_config.shows_the_options
class AdamW(Adam, torch.optim.AdamW):
    """A torch.optim.AdamW with its state in host RAM. See `hostadam.Adam`."""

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
        **options: Any,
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
            **options,
        )
