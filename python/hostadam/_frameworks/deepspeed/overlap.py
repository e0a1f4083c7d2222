"""Runs the one-pass update in the background, in the order in which the next forward needs it.

The weight guard makes each use of a weight, a master or a moment wait for its own part.
"""

import functools
import threading
from typing import Any, NamedTuple

from torch import Tensor, nn

from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.deepspeed.mixin import Mixin, overrides
from hostadam._frameworks.deepspeed.one_pass import Partition
from hostadam._frameworks.deepspeed.releases import STAGE_3
from hostadam._frameworks.patching import Function, around, replaced
from hostadam._optim import attach
from hostadam._optim.attach import Segment, Segments
from hostadam._torch import holders

_BUCKET = "_PartitionedParameterCoordinator__prefetch_bucket_sz"
_IN_FLIGHT = "_PartitionedParameterCoordinator__inflight_param_registry"
_FETCH = table.uses(
    "deepspeed.runtime.zero.partitioned_param_coordinator",
    "PartitionedParameterCoordinator.fetch_sub_module",
    "to hold one engine's prefetch to one bucket",
    Feature.ZERO,
)


class _Cut(NamedTuple):
    """The elements of a partition that belong to one parameter, with any padding after them."""

    param: Tensor
    partition: int
    start: int
    end: int


def _cuts(index: int, partition: Partition) -> list[_Cut]:
    base, params = int(partition.weights.storage_offset()), partition.params
    # ZeRO-3 keeps its part of a parameter in `ds_tensor`.
    offsets = (int(getattr(param, "ds_tensor", param).storage_offset()) - base for param in params)
    in_memory = sorted(zip(offsets, params, strict=True), key=lambda pair: pair[0])
    ends = [*(start for start, _ in in_memory[1:]), partition.master.numel()]
    pairs = zip(in_memory, ends, strict=True)
    return [_Cut(param, index, start, end) for (start, param), end in pairs if start < end]


class Overlap(Mixin):
    """The overlapped step of ZeRO-1 and ZeRO-2, which ZeRO-3's extends."""

    def set_up(self) -> None:
        attach.overlap_segments(self.optimizer)
        self._arrivals, self._has_a_gradient = attach.Arrivals(), False
        self._cuts = [cut for pair in enumerate(self._partitions()) for cut in _cuts(*pair)]
        self._arrival_hooks = [
            cut.param.register_hook(functools.partial(self._note_arrival, id(cut.param)))
            for cut in self._cuts
            if cut.param.requires_grad
        ]
        self._own_holders = self._weight_holders()

    def _weight_holders(self) -> int:
        return sum(holders.others_with_the_storage(each.weights) for each in self._partitions())

    def _watched(self) -> list[Tensor]:
        return [cut.param for cut in self._cuts]

    def _note_arrival(self, param_id: int, grad: Tensor) -> None:
        if not self._has_a_gradient:
            # DeepSpeed is about to write the buffer that the update reads.
            attach.settle([partition.master for partition in self._partitions()])
        self._has_a_gradient = True
        self._arrivals.note(param_id)

    def _segments(self) -> Segments:
        """Gradients arrive in the reverse order of first use. ZeRO-3 gathers its small, persistent
        parameters within `step()`, so those come before all others."""

        def urgency(cut: _Cut) -> tuple[bool, int]:
            return not getattr(cut.param, "ds_persist", False), self._arrivals.rank(cut.param)

        partitions = self._partitions()
        segments = [
            Segment(partitions[i].master, start, end - start, partitions[i].weights[start:end])
            for _, i, start, end in sorted(self._cuts, key=urgency)
        ]
        return Segments(segments, self._clears_gradients())

    @overrides()
    def step(self, *args: Any, **kwargs: Any) -> Any:
        attach.synchronize(self.optimizer)
        self._has_a_gradient = False
        # Nothing could make the users of the program's own aliases wait on other threads.
        has_aliases = self._weight_holders() > self._own_holders
        try:
            return super().step(*args, **kwargs)
        finally:
            # An earlier guard would block DeepSpeed, which renews its views of all weights.
            attach.watch(self.optimizer, self._watched())
            if has_aliases:
                attach.synchronize(self.optimizer)

    @overrides()
    def destroy(self, *args: Any, **kwargs: Any) -> None:
        attach.GUARD.wait_and_rest()
        for hook in self._arrival_hooks:
            hook.remove()
        super().destroy(*args, **kwargs)


class OverlapStage3(Overlap):
    """The overlapped step of ZeRO-3."""

    def set_up(self) -> None:
        super().set_up()
        self._fetching = threading.Lock()
        coordinator = self._get_param_coordinator()
        method = _FETCH.target.rpartition(".")[2]
        if all(hasattr(coordinator, name) for name in (_BUCKET, _IN_FLIGHT, method)):
            around(coordinator, method, self._fetch_one_bucket_ahead)

    def _watched(self) -> list[Tensor]:
        return [cut.param.ds_tensor for cut in self._cuts]  # type: ignore[attr-defined]

    def _fetch_one_bucket_ahead(
        self, fetch: Function, module: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        """Each module prefetches one more bucket, so the gathers run ever further ahead of the
        forward, which would then wait for updates that it does not need yet. The limit always
        holds: all ranks must gather alike, and a backward that made up for it would take memory."""
        # Two threads of a backward can fetch one leaf module, and the second then only waits.
        if not self._fetching.acquire(blocking=False):
            fetch(module, *args, **kwargs)
            return
        try:
            coordinator = self._get_param_coordinator()
            own = set(map(id, module.parameters(recurse=False)))
            ahead = sum(p.ds_numel for p in getattr(coordinator, _IN_FLIGHT) if id(p) not in own)
            with replaced(coordinator, _BUCKET, getattr(coordinator, _BUCKET) - ahead):
                fetch(module, *args, **kwargs)
        finally:
            self._fetching.release()

    @overrides(STAGE_3)
    def _post_step(self, *args: Any, **kwargs: Any) -> None:
        """`step()` ends with this, which gathers the persistent parameters."""
        attach.watch(self.optimizer, [])
        super()._post_step(*args, **kwargs)


@table.wraps(
    "deepspeed.runtime.zero.partition_parameters",
    "Init._ensure_availability_of_partitioned_params",
    "to make ZeRO-3's gathers wait for an overlapped update on any thread",
    Feature.OVERLAP,
    Feature.ZERO3_OVERLAP,
)
def _before_a_gather(ensure: Function, init: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    attach.settle([param.ds_tensor for param in params])
    ensure(init, params, *args, **kwargs)
