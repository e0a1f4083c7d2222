"""Takes each parameter's gradient off its device as soon as backward has made it."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _features
from hostadam._features import Feature
from hostadam._gradients import cuda_graphs, keeper, replicas
from hostadam._gradients.arrivals import Arrivals
from hostadam._gradients.host_gradient import HostGradient
from hostadam._gradients.offloaded_gradient import OffloadedGradient
from hostadam._gradients.offloader import Offloader, Parameter
from hostadam._torch import dispatch, holders, layouts, private, shards, watching
from hostadam._torch.dispatch import Geometry


class Rule(NamedTuple):
    """The place of one parameter's gradient."""

    leaves: bool = False
    only_if_short: bool = False
    # Its keeper is told of the gradient.
    account: keeper.Account | None = None


class _Census:
    """The hook that runs before the program's own, and notes who has the gradient by then."""

    def __init__(self) -> None:
        self.taken: tuple[int, int] | None = None

    @private.disable_dynamo
    def __call__(self, param: Any) -> None:
        self.taken = None
        if _has_an_ordinary_gradient(param):
            self.taken = holders.tensor_id(param.grad), holders.others_with_the_gradient(param)


class ParameterHooks:
    """The hooks on one parameter. It keeps them alive, so they hold it and their owner weakly.

    They run after the program's own hooks, and leave a gradient alone that anyone else holds.
    """

    def __init__(self, held: Parameter, offloader: Offloader | None, arrivals: Arrivals) -> None:
        self._param = held.weakly()
        again = weakref.WeakMethod(self.offload_again)
        self.slot = None if offloader is None else offloader.slot_for(self._param, again)
        self._offloader, self._arrivals = offloader, arrivals
        self._had_a_gradient = self._belongs_to_a_graph = self._was_on_a_gpu = False
        self.rule = Rule()
        self.keeper: keeper.Keeper | None = None
        self._census: _Census | None = None
        self._checked: tuple[Any, ...] = ()
        self._geometry: Geometry | None = None
        # torch hooks only what requires a gradient, but keeps the hooks while it is frozen.
        param, was_trained = held.tensor, held.tensor.requires_grad
        self._handles = [param.requires_grad_().register_post_accumulate_grad_hook(self)]
        if offloader is not None:
            self._handles.append(param.register_hook(self._before_accumulating))
        param.requires_grad_(was_trained)

    def set_rule(self, rule: Rule) -> None:
        if self.rule.leaves and not rule.leaves and self.slot is not None:
            self.slot.release()
        if rule.account != self.rule.account:
            keeper.leave(self)
            self.keeper = rule.account and keeper.join(rule.account, self)
        self.rule = rule

    def remove(self) -> None:
        keeper.leave(self)
        while self._handles:
            self._handles.pop().remove()

    @property
    def nbytes(self) -> int:
        param = self._param()
        is_made = (
            param is not None and param.requires_grad and (param.is_cuda or self._was_on_a_gpu)
        )
        return int(shards.local(param).nbytes) if is_made else 0

    def is_on_the_gpu(self) -> bool:
        param: Any = self._param()
        return param is not None and _has_an_ordinary_gradient(param) and param.grad.is_cuda

    def surround_other_hooks(self, param: Tensor) -> None:
        hooks = watching.post_accumulate_hooks(param)
        if len(hooks) == 1 or not (self.rule.leaves and param.requires_grad):
            return
        if self._census is None and not all(map(_turn, hooks.values())):
            self._census = _Census()
            self._handles.append(param.register_post_accumulate_grad_hook(self._census))
        if (order := sorted(hooks, key=lambda key: _turn(hooks[key]))) != list(hooks):
            for key in order:
                hooks[key] = hooks.pop(key)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    @private.disable_dynamo
    def _before_accumulating(self, _: Tensor) -> None:
        if (param := self._param()) is not None:
            self._had_a_gradient = _has_an_ordinary_gradient(param)
            self.surround_other_hooks(param)

    @private.disable_dynamo
    def __call__(self, param: Any) -> None:
        self._arrivals.note(id(param))
        # A replay writes to the very memory that `.grad` had during the capture.
        self._belongs_to_a_graph |= cuda_graphs.is_capturing()
        self._was_on_a_gpu = param.is_cuda
        if self.keeper is not None and self._was_on_a_gpu and not self._belongs_to_a_graph:
            self.keeper.note_arrival(self, is_new=not self._had_a_gradient)
            if self.is_on_the_gpu() and self.keeper.keeps(self) and self.rule.only_if_short:
                return
        if not self._is_to_take(param):
            return
        # Autograd itself still holds a new gradient. A loop may have put a view of its own flat
        # buffer in `.grad`, and a hook may have handed the gradient to a collective.
        allowed = 0 if self._had_a_gradient else None
        if allowed is None and self._census is not None:
            gradient, others = self._census.taken or (None, 0)
            allowed = others if gradient == holders.tensor_id(param.grad) else 0
        if allowed is None or holders.others_with_the_gradient(param) <= allowed:
            self._offload(param)

    def offload_again(self) -> bool:
        """Takes a gradient that the program has put on the device. False while that is held."""
        if (param := self._param()) is None or not self._is_to_take(param):
            return True
        if holders.others_with_the_gradient(param) > 0:
            return False
        with torch.inference_mode(False), torch.no_grad():
            self._offload(param)
        return True

    def _is_to_take(self, param: Tensor) -> bool:
        if not self.rule.leaves or self.slot is None or self._belongs_to_a_graph:
            return False
        if Feature.OFFLOAD in _features.unavailable:
            return False
        if len(watching.post_accumulate_hooks(param)) > 1 and _offloading(param) is not self:
            self.slot.release()
            return False
        if self.rule.only_if_short:
            return self.is_on_the_gpu()
        return _has_an_ordinary_gradient(param)

    def _offload(self, param: Tensor) -> None:
        grad: Any = param.grad
        if grad.requires_grad or self._offloader is None or self.slot is None:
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
        may_stay = self.rule.only_if_short or self._census is not None
        is_exact = may_stay and replicas.may_have_copies(param)
        try:
            gradient = HostGradient(self._offloader, self.slot, grad, geometry, is_exact)
        except MemoryError:
            if not self.rule.only_if_short:
                raise
            # The margin on the GPU is generous, so the job may yet fit there.
            return
        gradient.add(grad)
        stand_in, weight = OffloadedGradient(gradient, geometry), shards.local(param)
        # torch assigns only a gradient on the weight's device, which block swapping may have left.
        if is_swapped := weight.device != grad.device:
            dispatch.describe_as(stand_in, weight)
        param.grad = shards.sharded_like(param, stand_in)
        if is_swapped:
            dispatch.describe_as(stand_in, grad)

    def _geometry_for(self, param: Tensor, grad: Tensor) -> Geometry | None:
        """Returns None for a gradient that the kernel will not take, which then stays in place."""
        if shards.is_fsdp1(param):
            return None
        weight = shards.local(param)
        kind = type(grad), grad.dtype, grad.device, weight.dtype, weight.shape, weight.stride()
        if kind != self._checked:
            self._checked, self._geometry = kind, None
            try:
                layouts.check_pair(weight, grad, is_offloaded=grad.is_cuda)
            except ValueError:
                return None
            self._geometry = Geometry(weight.shape, layouts.dense_strides(weight), 0)
        return self._geometry


def _turn(hook: Any) -> int:
    """The program's hooks have turn 0."""
    return {_Census: -1, ParameterHooks: 1}.get(type(hook), 0)


def _offloading(param: Tensor) -> ParameterHooks | None:
    """Of the optimizers that offload a parameter's gradient, the newest is likeliest to use it."""
    hooks = reversed(watching.post_accumulate_hooks(param).values())
    return next((hook for hook in hooks if type(hook) is ParameterHooks and hook.rule.leaves), None)


def offload_again(param: Tensor) -> None:
    if (hooks := _offloading(param)) is not None:
        hooks.offload_again()


def _has_an_ordinary_gradient(param: Tensor) -> bool:
    grad = param.grad
    if type(grad) is Tensor:
        return grad.layout == torch.strided and not grad.is_nested
    if grad is None or type(grad) is OffloadedGradient or grad.layout != torch.strided:
        return False
    return not (grad.is_nested or layouts.is_opaque(shards.local(grad)))


def _await_fsdp_offload(param: Any) -> None:
    """Under CPUOffloadPolicy, foreach_reduce of torch 2.10 and 2.11 calls the hook while
    the gradient's copy to the host is still queued on the current stream."""
    on_a_gpu_mesh = shards.is_dtensor(param) and param.device_mesh.device_type == "cuda"
    if on_a_gpu_mesh and shards.local(param).is_cpu:
        torch.cuda.current_stream().synchronize()
