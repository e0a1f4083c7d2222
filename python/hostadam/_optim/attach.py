"""The one door through which framework code reaches past the optimizer's public surface.

A name that is imported as itself is there for that code too.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam._config import Config
from hostadam._gradients import keeper, replicas
from hostadam._gradients.arrivals import Arrivals as Arrivals
from hostadam._gradients.cuda_graphs import note_cuda_graph_capture as note_cuda_graph_capture
from hostadam._gradients.hooks import offload_again as offload_again
from hostadam._gradients.keeper import gradients_without_room as gradients_without_room
from hostadam._gradients.offloaded_gradient import OffloadedGradient as OffloadedGradient
from hostadam._optim import registry
from hostadam._optim.adam import Adam
from hostadam._optim.inner import Dialect as Dialect
from hostadam._optim.inner import Inner as Inner
from hostadam._optim.inner import inner_of as inner_of
from hostadam._optim.inner import within as within
from hostadam._optim.pickles import keep_until_spawned as keep_until_spawned
from hostadam._optim.pickles import of_a_combined_class as of_a_combined_class
from hostadam._optim.registry import after_building as after_building
from hostadam._optim.registry import after_each_step as after_each_step
from hostadam._optim.registry import on_each_change as on_each_change
from hostadam._state import schema
from hostadam._state.loading import private_dicts as private_dicts
from hostadam._state.profile import Profile as Profile
from hostadam._step import footprint
from hostadam._step.request import Segment as Segment
from hostadam._step.request import Segments as Segments
from hostadam._step.request import StepRequest as StepRequest
from hostadam._step.runner import Runner
from hostadam._torch import shards
from hostadam._weights.guard import GUARD as GUARD
from hostadam._weights.pending import settle as settle


def ours(optimizer: Any) -> Adam | None:
    """Returns the optimizer of ours that does the work of this one, or of the one that it wraps."""
    for candidate in (optimizer, getattr(optimizer, "optimizer", None)):
        if found := candidate if isinstance(candidate, Adam) else inner_of(candidate):
            return found
    return None


def _runner(optimizer: Any) -> Runner:
    found = ours(optimizer)
    assert found is not None
    return found._runner


def live_optimizers() -> list[Any]:
    return list(registry.live)


def config_of(optimizer: Any) -> Config:
    return _runner(optimizer).config


def is_driven(optimizer: Adam) -> bool:
    """Whether a framework has been set up for our update, and could take no other."""
    return bool(optimizer._runner.profile.refusals)


def synchronize(optimizer: Any) -> None:
    _runner(optimizer).synchronize()


def overlaps_segments(optimizer: Adam) -> bool:
    return optimizer._runner.overlaps_segments


def overlap_segments(optimizer: Any) -> None:
    """From now on, a step in segments returns at once. The caller then calls `watch`."""
    _runner(optimizer).overlap_segments()


def watch(optimizer: Any, weights: Iterable[Tensor]) -> None:
    """Makes this thread, and any user of these weights, wait for a step in segments."""
    GUARD.arm(_runner(optimizer).workers.start_the_background(), weights)


def configure(optimizer: Adam, options: dict[str, Any]) -> None:
    optimizer._runner.residence.configure(config_of(optimizer).with_options(options))
    registry.note_change(optimizer)


def follow_groups(optimizer: Adam) -> None:
    """Tells the optimizer that a framework has swapped or wrapped its parameters."""
    optimizer._runner.residence.follow(optimizer.param_groups, optimizer.state)


def add_replicas(wrapper: object, params: Iterable[Tensor]) -> None:
    """Tells every optimizer that DDP reduces the gradients of these parameters in place."""
    replicas.add(wrapper, params)
    follow_all_groups()


def follow_all_groups() -> None:
    for optimizer in live_optimizers():
        follow_groups(optimizer)


def follow_moved(params: Iterable[Tensor]) -> None:
    """Tells the optimizers that have any of these parameters that they may have reached a GPU."""
    moved = {id(param) for param in params if param.is_cuda}
    for optimizer in live_optimizers() if moved else ():
        if any(id(p) in moved for group in optimizer.param_groups for p in group["params"]):
            follow_groups(optimizer)


def make_room_to_save(params: Iterable[Tensor]) -> None:
    """A shard may be gathered whole, and any other weight is at most copied in its turn."""
    if keeper.is_watching():
        sizes = [(shards.is_dtensor(p), p.numel() * p.element_size()) for p in params if p.is_cuda]
        gathered = sum(nbytes for is_sharded, nbytes in sizes if is_sharded)
        keeper.make_room_everywhere(gathered + max((nbytes for _, nbytes in sizes), default=0))


def set_profile(optimizer: Adam, profile: Profile) -> None:
    """Raises ValueError if the optimizer already uses something that the profile refuses."""
    optimizer._runner.residence.set_profile(profile, optimizer.param_groups)


def requested(optimizer: Any, request: StepRequest) -> AbstractContextManager[None]:
    """Has each `step()` in the block follow `request`, for a framework that passes no arguments."""
    return _runner(optimizer).requested(request)


def zeros(optimizer: Any, numel: int, dtype: torch.dtype) -> Tensor:
    """Returns a flat host tensor from the optimizer's pool, or raises MemoryError."""
    array = schema.Array("buffer", torch.empty(numel, device="meta"), dtype)
    return _runner(optimizer).workers.store.allocate([array])[0]


def create_state(optimizer: Adam) -> None:
    """Gives a new optimizer the state that a load can fill. _init_optim_state would step on
    zero gradients, which it allocates on the GPU beside its copy of the weights."""
    with optimizer._runner.exclusive(optimizer.state):
        if not optimizer.state:
            optimizer._runner.residence.create_state(optimizer.param_groups, optimizer.state)


def check_host_memory(optimizer: Adam) -> None:
    """Raises MemoryError if the RAM has no room for a new optimizer's first step."""
    residence = optimizer._runner.residence
    if not (optimizer.state or is_driven(optimizer) or residence.awaits_a_budget):
        footprint.check(optimizer.param_groups, residence)


class Habits(NamedTuple):
    """The facts about an optimizer's last step that its statistics leave out."""

    micro_batches: int
    # This many of the weights were waited for within `step()`, because they have aliases.
    unwatched: int
    offloaded_bytes: int


def with_state_on_the_gpu(optimizer: Adam) -> set[int]:
    """Returns the ids of those parameters."""
    return optimizer._runner.residence.placer.with_state_on_the_gpu()


def habits_of(optimizer: Adam) -> Habits:
    residence = optimizer._runner.residence
    gradients = residence.gradients
    return Habits(
        gradients.arrivals.micro_batches, residence.aliases.unwatched, gradients.offloaded_bytes
    )


def expected_size(optimizer: Adam) -> footprint.Size:
    return footprint.expected(optimizer.param_groups, optimizer._runner.residence)
