"""Keeps an optimizer's Placement in line with its parameters, and with the process's budget."""

import contextlib
import gc
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hostadam._config import Config
from hostadam._gradients import replicas
from hostadam._options import Group
from hostadam._placement import placement
from hostadam._placement.placement import Place, Placement, Shard, Side
from hostadam._torch import layouts, shards

_placers: "weakref.WeakSet[Placer]" = weakref.WeakSet()


def _largest_part(param: Any) -> int:
    shape = list(param.shape)
    if shards.is_dtensor(param):
        for ranks, sharding in zip(param.device_mesh.shape, param.placements, strict=True):
            if (dim := getattr(sharding, "dim", None)) is not None:
                shape[dim] = -(-shape[dim] // ranks)
    return math.prod(shape)


def _facts(param: Tensor, group: Group) -> tuple[Any, ...]:
    """These are quick to read, and the placement stands for as long as they do."""
    # A lazy module's parameter has no shape before its first forward.
    shape = None if torch.nn.parameter.is_lazy(param) or param.is_nested else param.shape
    tensor = id(param), param.requires_grad, param.dtype, param.device, shape
    return *tensor, group["amsgrad"], replicas.is_replicated(param)


def _describe(param: Tensor, group: Group, config: Config) -> Shard:
    can_leave = not replicas.is_replicated(param)
    if not config.gpu_state_bytes or torch.nn.parameter.is_lazy(param):
        return Shard(0, param.dtype, gpu=None, gradient_can_leave=can_leave)
    if shards.is_fsdp1(param):
        raise ValueError("hostadam: gpu_state_bytes needs FSDP2, not FSDP1")
    weight = shards.local(param)
    suits_the_gpu = (
        weight.is_cuda
        and (param.requires_grad or param.grad is not None)
        and weight.dtype in layouts.KERNEL_DTYPES
        and not layouts.unreadable(weight)
        and layouts.has_strides(weight, layouts.dense_strides(weight))
    )
    gpu = weight.device.index if suits_the_gpu else None
    return Shard(_largest_part(param), param.dtype, bool(group["amsgrad"]), gpu, can_leave)


class Placer:
    """The owner of one optimizer's Placement. It moves nothing."""

    def __init__(self) -> None:
        self.placement = Placement()
        # These are by id, in the order of the placement.
        self.params: dict[int, Tensor] = {}
        self._places: dict[int, Place] = {}
        # A checkpoint needs this to restore the placement, unless a load makes the same choice.
        self.record: list[int] | None = None
        self._chosen_for: tuple[Any, ...] = ()
        self._is_final = False
        _placers.add(self)

    def keeps_state_on_the_gpu(self, param: Tensor) -> bool:
        return self._places.get(id(param), Place()).state is Side.DEVICE

    def with_state_on_the_gpu(self) -> set[int]:
        """Returns the ids of those parameters."""
        if not self.placement.budget_bytes:
            return set()
        return {key for key, place in self._places.items() if place.state is Side.DEVICE}

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """An error in the block brings the earlier choice back."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def offloads_the_gradient(self, param: Tensor) -> bool:
        return self._places.get(id(param), Place()).gradient is Side.HOST

    def update(
        self,
        groups: list[Group],
        config: Config,
        rank: Callable[[Tensor], float] | None,
        recorded: Sequence[int] | None = None,
    ) -> bool:
        """Chooses again if the parameters have changed, and returns whether it has.

        Args:
            rank: gives a lower number to a parameter whose state is more wanted on its GPU. It is
                None until a step or a load needs the state, and no state is then added to a GPU.
            recorded: the positions whose state a checkpoint had on a GPU, which come first. Without
                them, the state that is there now comes first.
        """
        pairs = {id(p): (p, group) for group in groups for p in group["params"]}
        each = [_facts(param, group) for param, group in pairs.values()]
        facts = config.gpu_state_bytes, config.offloads_gradients, each
        is_known = facts == self._chosen_for and (self._is_final or rank is None)
        if is_known and recorded is None:
            return False

        params = [param for param, _ in pairs.values()]
        described = [_describe(param, group, config) for param, group in pairs.values()]
        order = [i for i, param in enumerate(params) if self.keeps_state_on_the_gpu(param)]
        if recorded is not None:
            order = [i for i in recorded if i < len(params)]
        if rank is not None:
            order += sorted(range(len(params)), key=lambda i: rank(params[i]))
        taken = self._taken_by_others() if config.gpu_state_bytes and order else {}
        self.placement = placement.choose(described, config, order, taken)
        usual = placement.choose(described, config, None if rank else order, taken)
        self.record = None if self.placement == usual else self.placement.gpu_state
        self.params = dict(zip(pairs, params, strict=True))
        self._places = dict(zip(pairs, self.placement.places, strict=True))
        self._chosen_for, self._is_final = facts, rank is not None
        return True

    def _taken_by_others(self) -> Counter[int]:
        def total() -> Counter[int]:
            others = (placer for placer in list(_placers) if placer is not self)
            return sum((Counter(other.placement.budget_bytes) for other in others), Counter())

        # The ranks must agree, however many dropped optimizers each of them has yet to collect.
        if torch.distributed.is_initialized() and total():
            gc.collect()
        return total()
