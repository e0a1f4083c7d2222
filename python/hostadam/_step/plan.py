"""Checks every tensor of a step and collects them in a native batch. A plan writes no weight."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core, _options
from hostadam._options import Group, Precision
from hostadam._placement import gpu_budget
from hostadam._state import entries, schema, snapshots
from hostadam._state.conversion import Wanted
from hostadam._state.profile import Profile
from hostadam._state.schema import States
from hostadam._state.store import Store, arrays_of
from hostadam._step.failure import FailureLatch
from hostadam._step.residence import Residence
from hostadam._step.torch_lanes import FusedLane, PlainLane
from hostadam._torch import layouts, shards, subclasses


class GroupSettings(NamedTuple):
    """A group's hyperparameters as they are now, in the form that `Batch.add` takes."""

    options: _core.Options
    amsgrad: bool
    precision: Precision

    @staticmethod
    def of(group: Group, index: int) -> "GroupSettings":
        return GroupSettings(*_options.kernel_options(group, index), Precision.of(group))

    def for_param(self, param: Tensor) -> "GroupSettings":
        """The format of a DTensor or of a small weight may differ from that of its group."""
        precision = schema.precision_for(param, self.precision)
        return self if precision is self.precision else self._replace(precision=precision)


class _GroupPlan:
    """The parameters of one group that have a gradient, each once, in parallel lists."""

    def __init__(self, index: int, group: Group) -> None:
        self._index, self._group = index, group
        self.settings = GroupSettings.of(group, index)
        self.params, self.grads = _core.with_gradients(group["params"])
        self.weights: list[Tensor] = []
        self.states: list[Any] = []
        self._is_plain = True

    def find_states(self, state: States, keys: Any, values: Any) -> None:
        # Hashing a tensor calls Python code. Usually the state is in the order of the parameters,
        # which needs no hash and also proves that none is listed twice.
        count = len(self.params)
        self.states = list(islice(values, count))
        in_order = list(map(is_, islice(keys, count), self.params))
        if len(in_order) < count or not all(in_order):
            self.params, self.grads = _core.with_gradients(dict.fromkeys(self.params))
            self.states = list(map(state.get, self.params))

    def take_local_parts(self, read_gradient: Callable[[Tensor], Any]) -> None:
        self.weights = self.params.copy()
        if not set(map(type, self.params)).issubset(shards.PLAIN_TYPES):
            self._is_plain = False
            self.weights = list(map(shards.local, self.params))
            self.grads = list(map(shards.local_grad, self.params, self.grads))
        if self.settings.precision.state_dtype == "int8":
            self._is_plain &= not any(map(schema.is_exempt_from_int8, self.params))
        if not set(map(type, self.grads)).issubset(shards.PLAIN_TYPES):
            self.grads = [read_gradient(g) if layouts.is_opaque(g) else g for g in self.grads]

    def add_to(self, batch: _core.Batch, on_gpu: set[int]) -> list[int]:
        """Returns the positions that the batch could not take as they are, or is not to take."""
        states = self.states
        if on_gpu:
            states = [
                None if id(p) in on_gpu else s for p, s in zip(self.params, states, strict=True)
            ]
        if self._is_plain:
            return batch.add(self.weights, self.grads, states, *self.settings, True)
        left_out = []
        for i, param in enumerate(self.params):
            # Every call on a StateTensor would otherwise go through Python.
            with subclasses.unwatched():
                state = shards.local_state(states[i])
            settings = self.settings.for_param(param)
            if batch.add([self.weights[i]], [self.grads[i]], [state], *settings, False):
                left_out.append(i)
        return left_out

    def check(self, i: int) -> None:
        """Raises ValueError unless this parameter can be updated."""
        param, grad = self.params[i], self.grads[i]
        try:
            if shards.is_delegated(param):
                PlainLane.check(param)
            elif not isinstance(grad, _core.GradientBuffer):
                # Block swapping moves a weight to the CPU, and leaves its gradient behind.
                is_left_behind = self.weights[i].is_cpu and grad.is_cuda
                layouts.check_pair(self.weights[i], grad, is_offloaded=is_left_behind)
                if is_left_behind:
                    self.grads[i] = grad.cpu()
            else:
                layouts.check_pair(self.weights[i], grad.tensor, is_offloaded=True)
            schema.check_suits(param, self.settings.precision)
            if self.states[i] is not None:
                entries.check(self.states[i], param)
        except ValueError as error:
            raise self.error(i, error) from None

    def wanted(self, i: int, on_gpu: bool) -> Wanted:
        (_, amsgrad, precision), entry = self.settings, self.states[i] or {}
        amsgrad = schema.has_maximum(entry, amsgrad) if on_gpu else amsgrad
        return Wanted(self.params[i], entry, amsgrad, precision, on_gpu)

    def restride(self, i: int, batch: _core.Batch) -> None:
        """Replaces a weight or a gradient whose layout the kernel cannot walk with a copy."""
        strides = layouts.dense_strides(self.weights[i])
        if not isinstance(grad := self.grads[i], _core.GradientBuffer):
            self.grads[i] = layouts.restrided(grad, strides)
        elif not layouts.has_strides(grad.tensor, strides):
            self.grads[i] = copy = _core.GradientBuffer(layouts.restrided(grad.tensor, strides))
            copy.mark_written()
            copy.multiply(grad.scale)
        if not batch.takes_as_strided(self.weights[i], self.grads[i]):
            self.weights[i] = layouts.restrided(self.weights[i], strides)

    def install(self, i: int, new: schema.State, state: States) -> None:
        """The user may hold the old dictionary, so it is kept unless it has to change its class."""
        old = state.get(self.params[i])
        if old is not None and isinstance(old, type(new)):
            old.clear()
            old.update(new)
        else:
            state[self.params[i]] = new
        self.states[i] = state[self.params[i]]

    def remove(self, i: int) -> None:
        for values in (self.params, self.weights, self.grads, self.states):
            del values[i]

    def describe(self, i: int) -> str:
        return layouts.describe(self._group, self._index, self.params[i])

    def error(self, i: int, cause: object) -> ValueError:
        return ValueError(f"hostadam cannot update {self.describe(i)}: {cause}")


class ReadyPlan:
    """The usual step, which native code has read whole from the groups and the state.

    It makes the same update as `FullPlan`, at little more than half the fixed cost.
    """

    has_other_writes = False

    def __init__(self, batch: _core.Batch) -> None:
        self.batch = batch

    @property
    def params(self) -> list[Tensor]:
        return self.batch.weights()

    def gradients(self) -> tuple[list[Tensor], list[Any]]:
        """Returns every parameter that the step updates, and this rank's part of its gradient."""
        return self.params, self.batch.grads()


class FullPlan:
    """A step that Python has read, looking closely only at what the batch leaves out."""

    def __init__(self, groups: list[Group], state: States, residence: Residence) -> None:
        self._state, self._on_gpu = state, residence.placer.with_state_on_the_gpu()
        snapshots.separate_from(state.values())
        # The background queue takes only contiguous weights.
        self._takes_strided = not residence.config.overlap
        self._groups = [_GroupPlan(index, group) for index, group in enumerate(groups)]
        keys, values = iter(state), iter(state.values())
        for group in self._groups:
            group.find_states(state, keys, values)
        for group in self._groups:
            group.take_local_parts(residence.gradients.readable)

        # These are new, or have a layout or a state that the kernel cannot take as it is.
        self._unready: list[tuple[_GroupPlan, int]] = []
        self._for_torch: list[tuple[_GroupPlan, int, PlainLane | FusedLane]] = []
        slice_elements = gpu_budget.slice_elements(residence.config.gpu_state_bytes)
        for group, i in self._collect():
            group.check(i)
            param, (options, amsgrad, _) = group.params[i], group.settings
            if shards.is_delegated(param):
                assert param.grad is not None
                self._for_torch.append((group, i, PlainLane(param, param.grad, options, amsgrad)))
            elif id(param) in self._on_gpu:
                lane = FusedLane(param, group.grads[i], options, amsgrad, slice_elements)
                self._for_torch.append((group, i, lane))
            else:
                self._unready.append((group, i))
        # `prepare` gives each of these updates the state that it writes.
        self.torch_lanes: list[tuple[PlainLane | FusedLane, schema.State]] = []
        # Each pair has a non-contiguous weight, and the copy of it that the kernel updates.
        self.copied_weights: list[tuple[Tensor, Tensor]] = []

    @property
    def needs_preparing(self) -> bool:
        return bool(self._unready or self._for_torch)

    @property
    def has_unready_tensors(self) -> bool:
        return bool(self._unready)

    @property
    def has_other_writes(self) -> bool:
        """Whether the step writes anything outside its batch."""
        return bool(self.torch_lanes or self.copied_weights)

    @property
    def params(self) -> list[Tensor]:
        """After `prepare`, these are in the order of the batch."""
        return [param for group in self._groups for param in group.params]

    def gradients(self) -> tuple[list[Tensor], list[Any]]:
        """Returns every parameter that the step updates, and this rank's part of its gradient."""
        return self.params, [grad for group in self._groups for grad in group.grads]

    def delegated_names(self) -> list[str]:
        return [group.describe(i) for group, i, lane in self._for_torch if type(lane) is PlainLane]

    def state_bytes_on_a_gpu(self) -> int:
        """Counts the state of the kernel's parameters that something has moved off the host."""
        parts = (part for group, i in self._unready for part in arrays_of(group.states[i]).values())
        return sum(part.nbytes for part in parts if part.is_cuda)

    def check_for_segments(self) -> None:
        for group in self._groups:
            for i, weight in enumerate(group.weights):
                if not (weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()):
                    raise group.error(i, "only a contiguous float32 CPU parameter has segments")

    def _collect(self) -> list[tuple[_GroupPlan, int]]:
        self.batch = _core.Batch(self._takes_strided)
        return [
            (group, i) for group in self._groups for i in group.add_to(self.batch, self._on_gpu)
        ]

    def prepare(self, store: Store, profile: Profile, latch: FailureLatch) -> None:
        """Creates or converts the state that the step needs. An error changes nothing."""
        for group, i in self._unready:
            weight = group.weights[i]
            group.restride(i, self.batch)
            if group.weights[i] is not weight:
                self.copied_weights.append((weight, group.weights[i]))
        others = [(group, i) for group, i, _ in self._for_torch]
        places = [*self._unready, *others]
        wanted = [group.wanted(i, id(group.params[i]) in self._on_gpu) for group, i in places]
        states = store.prepare(wanted, profile)

        latch.begin_writes()
        for (group, i), state in zip(places, states, strict=True):
            group.install(i, state, self._state)
        latch.end_writes()

        self.torch_lanes = [(lane, group.states[i]) for group, i, lane in self._for_torch]
        for group, i in sorted(others, key=lambda place: -place[1]):
            group.remove(i)
        for group, i in self._collect() if self._unready else ():
            raise group.error(i, "its memory or that of its state cannot be read through DLPack")


Plan = ReadyPlan | FullPlan


def ready_plan(groups: list[Group], state: States) -> ReadyPlan | None:
    """Returns None unless every tensor is ready and every hyperparameter is a built-in value."""
    if not isinstance(state, defaultdict) or snapshots.are_pending():
        return None
    batch = _core.ready_batch(groups, state, shards.PLAIN_TYPES)
    return None if batch is None else ReadyPlan(batch)
