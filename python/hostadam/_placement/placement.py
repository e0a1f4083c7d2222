"""Chooses where each parameter's weight, gradient and state live."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from hostadam._config import Config
from hostadam._placement import gpu_budget
from hostadam._state import schema


class Side(enum.Enum):
    """One end of the link. DEVICE is where the model computes, even if that is the CPU."""

    DEVICE = enum.auto()
    HOST = enum.auto()


class Place(NamedTuple):
    """The side on which each part of one parameter lives."""

    weight: Side = Side.DEVICE
    gradient: Side = Side.DEVICE
    state: Side = Side.HOST


class Shard(NamedTuple):
    """The facts about one parameter that decide its place. They are the same on every rank."""

    # The largest part that any rank has of it has this many.
    elements: int
    dtype: torch.dtype
    amsgrad: bool = False
    # This is the GPU that could hold its state, if there is one.
    gpu: int | None = 0
    gradient_can_leave: bool = True

    @property
    def budget_bytes(self) -> int:
        """What its state and its gradient take of `gpu_state_bytes`."""
        dtypes = [*schema.dtypes("float32", self.dtype, self.amsgrad).values(), self.dtype]
        return gpu_budget.allocated_bytes(self.elements * dtype.itemsize for dtype in dtypes)


class Placement(NamedTuple):
    """The place of each parameter, in order, and the bytes of each GPU's budget that they take."""

    places: tuple[Place, ...] = ()
    budget_bytes: Mapping[int, int] = {}

    @property
    def gpu_state(self) -> list[int]:
        """The positions of the parameters whose state is on their GPU."""
        return [i for i, place in enumerate(self.places) if place.state is Side.DEVICE]


_BESIDE_THE_WEIGHT, _STATE_ON_THE_HOST = Place(state=Side.DEVICE), Place()
_BOTH_ON_THE_HOST = Place(gradient=Side.HOST)


def choose(
    shards: Sequence[Shard],
    config: Config,
    order: Iterable[int] | None = None,
    taken: Mapping[int, int] | None = None,
) -> Placement:
    """Keeps each state on its GPU that still fits, and offloads the other gradients if asked to.

    Args:
        order: the positions whose state may stay on a GPU, the most wanted first. The default is
            all of them in turn.
        taken: what the process's other optimizers have of each GPU's budget.
    """
    budget, used, kept = config.gpu_state_bytes, Counter[int](), set()
    room = budget - gpu_budget.temporary_bytes(budget)
    for i in dict.fromkeys(range(len(shards)) if order is None else order) if budget else ():
        if (gpu := shards[i].gpu) is not None:
            needed = shards[i].budget_bytes
            if (taken or {}).get(gpu, 0) + used[gpu] + needed <= room:
                used[gpu] += needed
                kept.add(i)

    def place(i: int, shard: Shard) -> Place:
        if i in kept:
            return _BESIDE_THE_WEIGHT
        leaves = config.offloads_gradients and shard.gradient_can_leave
        return _BOTH_ON_THE_HOST if leaves else _STATE_ON_THE_HOST

    return Placement(tuple(place(*pair) for pair in enumerate(shards)), used)
