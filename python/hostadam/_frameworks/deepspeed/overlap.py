"""Runs the one-pass update in the background, in the order in which the next forward needs it.

The weight guard makes each use of a weight, a master or a moment wait for its own part.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hostadam._frameworks import table
from hostadam._frameworks.deepspeed.mixin import Mixin
from hostadam._frameworks.deepspeed.one_pass import Partition
from hostadam._frameworks.patching import Function
from hostadam._optim import attach
from hostadam._optim.attach import Piece, Pieces


def _pieces_by_parameter(partition: Partition) -> Iterator[tuple[Tensor, Piece]]:
    """Cuts a master where each parameter starts. Padding goes with the parameter before it."""
    master, weights, params = partition
    # ZeRO-3 keeps its part of a parameter in `ds_tensor`.
    offsets = [int(getattr(p, "ds_tensor", p).storage_offset()) for p in params]
    in_memory = sorted(range(len(params)), key=offsets.__getitem__)
    starts = [0, *(offsets[i] - int(weights.storage_offset()) for i in in_memory[1:])]
    for i, start, end in zip(in_memory, starts, [*starts[1:], master.numel()], strict=True):
        if start < end:
            yield params[i], Piece(master, start, end - start, weights[start:end])


class Overlap(Mixin):
    def set_up(self) -> None:
        self._background = attach.allow_background_pieces(self.optimizer)
        # For each parameter's id, the number of gradients that had arrived before its latest one.
        self._arrivals: dict[int, int] = {}
        self._arrived = 0
        self._arrival_hooks = [
            param.register_hook(functools.partial(self._note_arrival, id(param)))
            for partition in self._partitions()
            for param in partition.params
            if param.requires_grad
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

        def urgency(entry: tuple[Tensor, Piece]) -> tuple[bool, int]:
            return getattr(entry[0], "ds_persist", False), self._arrivals.get(id(entry[0]), 0)

        entries = [entry for p in self._partitions() for entry in _pieces_by_parameter(p)]
        pieces = [piece for _, piece in sorted(entries, key=urgency, reverse=True)]
        return Pieces(pieces, self._clears_gradients(), in_background=True)

    def wait_for_weights(self, weights: list[Tensor]) -> None:
        self._background.wait_for(weights)

    def _post_step(self, *args: Any) -> None:
        """ZeRO-3's `step()` ends with this, which gathers the persistent parameters."""
        self._background.watch_weights()
        super()._post_step(*args)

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


@table.wraps(
    "deepspeed.runtime.zero.partition_parameters",
    "Init._ensure_availability_of_partitioned_params",
    "to make ZeRO-3's gathers wait for an overlapped update on any thread",
)
def _before_a_gather(ensure: Function, init: Any, params: list[Any]) -> None:
    for param in params:
        if isinstance(zero := getattr(param, "_z3_optimizer", None), Overlap):
            zero.wait_for_weights([param.ds_tensor])
    ensure(init, params)
