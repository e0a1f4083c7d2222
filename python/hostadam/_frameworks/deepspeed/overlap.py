"""Runs the one-pass update in the background, in the order in which the next forward needs it.

The weight guard makes each use of a weight, a master or a moment wait for its own part.
"""

import functools
import threading
from typing import Any, NamedTuple

from torch import Tensor, nn

from hostadam._frameworks import table
from hostadam._frameworks.deepspeed.mixin import Mixin
from hostadam._frameworks.deepspeed.one_pass import Partition
from hostadam._frameworks.patching import Function, around, replaced
from hostadam._optim import attach
from hostadam._optim.attach import Piece, Pieces

_BUCKET = "_PartitionedParameterCoordinator__prefetch_bucket_sz"
_IN_FLIGHT = "_PartitionedParameterCoordinator__inflight_param_registry"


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
    def set_up(self) -> None:
        self._background = attach.allow_background_pieces(self.optimizer)
        # For each parameter's id, the number of gradients that had arrived before its latest one.
        self._arrivals: dict[int, int] = {}
        self._arrived = 0
        self._cuts = [cut for pair in enumerate(self._partitions()) for cut in _cuts(*pair)]
        self._arrival_hooks = [
            cut.param.register_hook(functools.partial(self._note_arrival, id(cut.param)))
            for cut in self._cuts
            if cut.param.requires_grad
        ]

    def _note_arrival(self, param_id: int, grad: Tensor) -> None:
        if self._arrived == 0:
            # DeepSpeed is about to write the buffer that the update reads.
            self._background.wait_for([partition.master for partition in self._partitions()])
        self._arrived += 1
        self._arrivals[param_id] = self._arrived

    def _pieces(self) -> Pieces:
        """Gradients arrive in the reverse order of first use. ZeRO-3 gathers its small, persistent
        parameters within `step()`, so those come before all others."""

        def urgency(cut: _Cut) -> tuple[bool, int]:
            return getattr(cut.param, "ds_persist", False), self._arrivals.get(id(cut.param), 0)

        partitions = self._partitions()
        pieces = [
            Piece(partitions[i].master, start, end - start, partitions[i].weights[start:end])
            for _, i, start, end in sorted(self._cuts, key=urgency, reverse=True)
        ]
        return Pieces(pieces, self._clears_gradients(), in_background=True)

    def step(self, closure: Any = None) -> Any:
        self._background.wait()
        self._arrived = 0
        try:
            return super().step(closure)
        finally:
            # An earlier guard would block DeepSpeed, which renews its views of all weights.
            self._background.watch_weights()

    def destroy(self) -> None:
        self._background.wait()
        for hook in self._arrival_hooks:
            hook.remove()
        super().destroy()


class OverlapStage3(Overlap):
    def set_up(self) -> None:
        super().set_up()
        self._fetching = threading.Lock()
        coordinator = self._get_param_coordinator()
        if hasattr(coordinator, _BUCKET) and hasattr(coordinator, _IN_FLIGHT):
            around(coordinator, "fetch_sub_module")(self._fetch_one_bucket_ahead)

    def _fetch_one_bucket_ahead(self, fetch: Function, module: nn.Module, forward: bool) -> None:
        """Each module prefetches one more bucket, so the gathers run ever further ahead of the
        forward, which would then wait for updates that it does not need yet. The limit always
        holds: all ranks must gather alike, and a backward that made up for it would take memory."""
        # Two threads of a backward can fetch one leaf module, and the second then only waits.
        if not self._fetching.acquire(blocking=False):
            fetch(module, forward)
            return
        try:
            coordinator = self._get_param_coordinator()
            own = set(map(id, module.parameters(recurse=False)))
            ahead = sum(p.ds_numel for p in getattr(coordinator, _IN_FLIGHT) if id(p) not in own)
            with replaced(coordinator, _BUCKET, getattr(coordinator, _BUCKET) - ahead):
                fetch(module, forward)
        finally:
            self._fetching.release()

    def wait_for_weights(self, weights: list[Tensor]) -> None:
        self._background.wait_for(weights)

    def _post_step(self, *args: Any) -> None:
        """`step()` ends with this, which gathers the persistent parameters."""
        self._background.watch_weights()
        super()._post_step(*args)


@table.wraps(
    "deepspeed.runtime.zero.partition_parameters",
    "Init._ensure_availability_of_partitioned_params",
    "to make ZeRO-3's gathers wait for an overlapped update on any thread",
)
def _before_a_gather(ensure: Function, init: Any, params: list[Any]) -> None:
    for param in params:
        if isinstance(zero := getattr(param, "_z3_optimizer", None), OverlapStage3):
            zero.wait_for_weights([param.ds_tensor])
    ensure(init, params)
