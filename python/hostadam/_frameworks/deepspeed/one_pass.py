"""Folds ZeRO-Offload's host passes (unscale and clip, Adam, narrow, clear) into the kernel's one.

This depends on what a few DeepSpeed methods do, so it applies only where their source is known.
"""

import ast
import functools
import hashlib
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from hostadam._frameworks.patching import Function, around, replaced
from hostadam._optim import attach
from hostadam._optim.adam import Adam
from hostadam._optim.attach import Piece, Pieces, StepRequest

_METHODS = {
    "DeepSpeedZeroOptimizer": {
        "step",
        "_optimizer_step",
        "unscale_and_clip_grads",
        "reset_cpu_buffers",
    },
    "DeepSpeedZeroOptimizer_Stage3": {
        "step",
        "_optimizer_step",
        "_grad_scale_for_cpu_adam",
        "_can_copy_back_from_cpu_adam",
        "_cpu_adam_step_and_copy_back",
        "_reassign_or_swap_out_partitioned_parameters",
    },
}
# fingerprint() of the two classes in this release of DeepSpeed.
KNOWN_VERSION = "0.20.4"
KNOWN = {"3e50a8f367188189", "8220cf34d2481142"}


@functools.cache
def fingerprint(zero_class: type) -> str:
    """A hash of the methods that the folding relies on, without their comment lines."""
    source = inspect.getsource(sys.modules[zero_class.__module__])
    lines, digest = source.splitlines(), hashlib.sha256()
    (definition,) = (
        n for n in ast.parse(source).body if getattr(n, "name", "") == zero_class.__name__
    )
    for node in ast.iter_child_nodes(definition):
        if isinstance(node, ast.FunctionDef) and node.name in _METHODS[zero_class.__name__]:
            for line in lines[node.lineno - 1 : node.end_lineno]:
                if line.strip() and not line.lstrip().startswith("#"):
                    digest.update(line.encode())
    return digest.hexdigest()[:16]


def _request(master: Tensor, target: Tensor, multiplier: float, clears: bool) -> StepRequest:
    whole = Piece(master, 0, master.numel(), target)
    return StepRequest(multiplier, weight_copy=Pieces([whole], clear_grads=clears))


class _Written(Tensor):
    """Stands for a 16-bit buffer that the kernel has filled, in `buffer.data.copy_(master)`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self

    def copy_(self, *_: Any, **__: Any) -> Tensor:
        return self


def _fold_stage_1_and_2(zero: Any, optimizer: Adam) -> None:
    multiplier = torch.ones(1, dtype=torch.float32, device="cpu")
    cleared: list[Tensor] = []

    @around(zero, "unscale_and_clip_grads")
    def record_the_factor(scale: Function, grads: list[Tensor], norm: Any) -> None:
        scale([multiplier.fill_(1.0)], norm)

    @around(zero, "_optimizer_step")
    def one_pass(step: Function, group: int) -> None:
        buffers = zero.param_buffer_of_bit16_for_cpu_offload_groups
        (partition,) = zero.get_bit16_param_group(group)
        # On the CPU, DeepSpeed's copy from buffer to partition is then from a tensor to itself.
        target = (partition if partition.is_cpu else buffers[group]).data
        master = zero.single_partition_of_fp32_groups[group]
        with attach.requested(optimizer, _request(master, target, multiplier.item(), True)):
            step(group)
        buffers[group] = target.as_subclass(_Written)
        cleared.append(master)

    @around(zero, "reset_cpu_buffers")
    def skip_what_is_clear(reset: Function) -> None:
        grads = [master.grad for master in cleared]
        for master in cleared:
            master.grad = None
        try:
            reset()
        finally:
            for master, grad in zip(cleared, grads, strict=True):
                master.grad = grad

    @around(zero, "step")
    def restore_the_buffers(step: Function, *args: Any, **kwargs: Any) -> Any:
        name = "param_buffer_of_bit16_for_cpu_offload_groups"
        try:
            with replaced(zero, name, list(getattr(zero, name))):
                return step(*args, **kwargs)
        finally:
            cleared.clear()


def _fold_stage_3(zero: Any, optimizer: Adam) -> None:
    """DeepSpeed passes the factor itself, and takes the copy for pinned bf16 on a GPU."""
    takes_the_copy = zero._can_copy_back_from_cpu_adam
    zero.deepspeed_adam_offload = True
    zero._can_copy_back_from_cpu_adam = lambda i: zero.fp16_partitioned_groups_flat[i] is not None

    @around(zero, "_cpu_adam_step_and_copy_back")
    def one_pass(pinned_pass: Function, sub_group: int, grad_scale: float) -> None:
        if takes_the_copy(sub_group):
            pinned_pass(sub_group, grad_scale)
            return
        target = zero.fp16_partitioned_groups_flat[sub_group].data.view(-1)
        master = zero.fp32_partitioned_groups_flat[sub_group]
        with attach.requested(optimizer, _request(master, target, grad_scale, False)):
            zero._optimizer_step(sub_group)
        zero._unflatten_partitioned_parameters(sub_group)


def fold_passes(zero: Any, optimizer: Adam) -> str:
    """Folds what can be folded, and says which path the steps will take."""
    kind: Any = type(zero)
    if hasattr(zero, "deepspeed_adam_offload"):
        zero.deepspeed_adam_offload = False
    if not (getattr(zero, "cpu_offload", False) or getattr(zero, "offload_optimizer", False)):
        return "masters on the device and moments on the host"
    if kind.__name__ not in _METHODS or fingerprint(kind) not in KNOWN:
        version = sys.modules["deepspeed"].__version__
        return f"in DeepSpeed's separate passes, as the internals of {version} are not known"
    if zero.torch_autocast_gradscaler:
        return "in DeepSpeed's separate passes, which torch_autocast's GradScaler needs"
    (_fold_stage_3 if kind.__name__.endswith("3") else _fold_stage_1_and_2)(zero, optimizer)
    return "in one pass"
