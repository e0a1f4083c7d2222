"""Takes each parameter's gradient off its device as soon as backward has made it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hostadam import _features
from hostadam._features import Feature
from hostadam._gradients import cuda_graphs
from hostadam._gradients.arrivals import Arrivals
from hostadam._gradients.host_gradient import HostGradient
from hostadam._gradients.offloaded_gradient import OffloadedGradient
from hostadam._gradients.offloader import Offloader
from hostadam._torch import layouts, shards, watching
from hostadam._torch.dispatch import Geometry


class ParameterHooks:
    """The hooks on one parameter. It keeps them alive, so they hold it and their owner weakly."""

    def __init__(
        self,
        param: Tensor,
        offloader: Offloader | None,
        arrivals: Arrivals,
        close_the_owner: "weakref.WeakMethod[Callable[[], None]]",
    ) -> None:
        for hook in watching.post_accumulate_hooks(param):
            if isinstance(hook, ParameterHooks) and (close := hook.close_the_owner()) is not None:
                close()
        self.close_the_owner: weakref.WeakMethod[Callable[[], None]] = close_the_owner
        self.slot = None if offloader is None else offloader.slot_for(param)
        self._offloader, self._arrivals = offloader, arrivals
        self._param = weakref.ref(param)
        self._had_a_gradient = self._leaves = False
        self._checked: tuple[Any, ...] = ()
        self._geometry: Geometry | None = None
        self._handles = [param.register_post_accumulate_grad_hook(self)]
        if offloader is not None:
            self._handles.append(param.register_hook(self._before_accumulating))

    def set_leaves(self, leaves: bool) -> None:
        if self._leaves and not leaves and self.slot is not None:
            self.slot.release()
        self._leaves = leaves

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def _before_accumulating(self, _: Tensor) -> None:
        param = self._param()
        self._had_a_gradient = param is not None and type(param.grad) is Tensor

    def __call__(self, param: Tensor) -> None:
        self._arrivals.note(id(param))
        stays = not self._leaves or Feature.OFFLOAD in _features.unavailable
        if stays or self._offloader is None or self.slot is None:
            return
        if self._had_a_gradient and not _reclaim_gradient(param):
            return
        grad = param.grad
        if grad is None or type(shards.local(grad)) is OffloadedGradient or grad.requires_grad:
            return
        if type(param) not in shards.PLAIN_TYPES:
            _await_fsdp_offload(param)
            grad = shards.local_grad(param, grad)
        if (geometry := self._geometry_for(param, grad)) is None:
            return
        if grad.stride() != geometry.stride or grad.is_neg():
            grad = grad.new_empty_strided(geometry.size, geometry.stride).copy_(grad)
        else:
            grad = cuda_graphs.safe_to_download(grad)
        gradient = HostGradient(self._offloader, self.slot, grad, geometry)
        gradient.add(grad)
        param.grad = shards.sharded_like(param, OffloadedGradient(gradient, geometry))

    def _geometry_for(self, param: Tensor, grad: Tensor) -> Geometry | None:
        """Returns None for a gradient that the kernel will not take, which then stays in place."""
        if grad.layout != torch.strided or shards.is_fsdp1(param):
            return None
        weight = shards.local(param)
        kind = type(grad), grad.dtype, grad.device, weight.dtype, weight.shape, weight.stride()
        if kind != self._checked:
            self._checked, self._geometry = kind, None
            try:
                layouts.check_pair(weight, grad)
            except ValueError:
                return None
            self._geometry = Geometry(weight.shape, layouts.dense_strides(weight), 0)
        return self._geometry


def _reclaim_gradient(param: Tensor) -> bool:
    """Whether `.grad` is the only way to a gradient that was there before this backward.

    A loop may have put a view of its own flat buffer there, and go on working with that buffer.
    """
    if param.grad is None:
        return False
    original, alias = weakref.ref(param.grad), param.grad.detach()
    param.grad = alias
    if (kept := original()) is not None:
        param.grad = kept
        return False
    return not watching.shares_its_storage(alias)


def _await_fsdp_offload(param: Any) -> None:
    """Under CPUOffloadPolicy, foreach_reduce of torch 2.10 and 2.11 calls the hook while
    the gradient's copy to the host is still queued on the current stream."""
    on_a_gpu_mesh = shards.is_dtensor(param) and param.device_mesh.device_type == "cuda"
    if on_a_gpu_mesh and shards.local(param).is_cpu:
        torch.cuda.current_stream().synchronize()
