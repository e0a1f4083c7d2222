"""Checks every tensor of a step and collects them in a native batch. A plan writes no weight."""

from collections import defaultdict
from collections.abc import Callable, MutableMapping
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core, _options
from hostadam._options import Group, Precision
from hostadam._state import entries, schema
from hostadam._state.conversion import Wanted
from hostadam._state.profile import Profile
from hostadam._state.store import Store
from hostadam._step.delegated import Delegated
from hostadam._step.failure import FailureLatch
from hostadam._step.gpu_state import GpuState
from hostadam._step.gpu_update import OnGpu
from hostadam._torch import layouts, shards

States = MutableMapping[Tensor, Any]


class GroupSettings(NamedTuple):
    """A group's hyperparameters as they are now, in the form that `Batch.add` takes."""

    options: _core.Options
    amsgrad: bool
    precision: Precision

    @staticmethod
    def of(group: Group, index: int) -> "GroupSettings":
        return GroupSettings(
            _options.kernel_options(group, index),
            _options.flag("amsgrad", group["amsgrad"]),
            Precision.of(group),
        )

    def for_param(self, param: Tensor) -> "GroupSettings":
        """The format of a DTensor may differ from that of its group."""
        precision = schema.precision_for(param, self.precision)
        return self if precision is self.precision else self._replace(precision=precision)


# It is given a gradient that is a tensor subclass, and returns what the kernel is to read.
ReadGradient = Callable[[Tensor], Any]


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

    def take_local_parts(self, read_gradient: ReadGradient) -> None:
        self.weights = self.params.copy()
        if not set(map(type, self.params)).issubset(shards.PLAIN_TYPES):
            self._is_plain = False
            self.weights = list(map(shards.local, self.params))
            self.grads = list(map(shards.local_grad, self.params, self.grads))
        if not set(map(type, self.grads)).issubset(shards.PLAIN_TYPES):
            self.grads = [read_gradient(g) if layouts.is_opaque(g) else g for g in self.grads]

    def add_to(self, batch: _core.Batch) -> list[int]:
        """Returns the positions that the batch could not take as they are."""
        if self._is_plain:
            return batch.add(self.weights, self.grads, self.states, *self.settings)
        left_out = []
        for i, param in enumerate(self.params):
            state, settings = shards.local_state(self.states[i]), self.settings.for_param(param)
            if batch.add([self.weights[i]], [self.grads[i]], [state], *settings):
                left_out.append(i)
        return left_out

    def check(self, i: int) -> Delegated | None:
        """Raises ValueError unless this parameter can be updated, by torch if one is returned."""
        param, grad, delegated = self.params[i], self.grads[i], None
        try:
            if shards.is_delegated(param):
                assert param.grad is not None
                delegated = Delegated(param, param.grad, *self.settings[:2])
                delegated.check()
            elif not isinstance(grad, _core.GradientBuffer):
                layouts.check_pair(self.weights[i], grad)
            else:
                layouts.check_pair(self.weights[i], grad.tensor, is_offloaded=True)
            schema.check_suits(param, self.settings.precision)
            if self.states[i] is not None:
                entries.check(self.states[i], param)
        except ValueError as error:
            raise self.error(i, error) from None
        return delegated

    def wanted(self, i: int) -> Wanted:
        _, amsgrad, precision = self.settings
        return Wanted(self.params[i], self.states[i] or {}, amsgrad, precision)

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

    needs_preparing = False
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
    """Most tensors go straight into the batch. Python looks only at those that it leaves out."""

    def __init__(
        self,
        groups: list[Group],
        state: States,
        takes_strided: bool,
        read_gradient: ReadGradient,
        gpu_state: GpuState,
    ) -> None:
        self._state, self._takes_strided = state, takes_strided
        self._groups = [_GroupPlan(index, group) for index, group in enumerate(groups)]
        keys, values = iter(state), iter(state.values())
        for group in self._groups:
            group.find_states(state, keys, values)
        for group in self._groups:
            group.take_local_parts(read_gradient)

        # These are new, or have a layout or a state that the kernel cannot take as it is.
        self._unready: list[tuple[_GroupPlan, int]] = []
        self._delegated: list[tuple[_GroupPlan, int, Delegated]] = []
        self._on_gpus: list[tuple[_GroupPlan, int]] = []
        # These are the updates that torch does, each with the state that it writes.
        self.delegated: list[tuple[Delegated | OnGpu, schema.State]] = []
        for group, i in self._collect():
            if (delegated := group.check(i)) is not None:
                self._delegated.append((group, i, delegated))
            elif (param := group.params[i]) in gpu_state:
                self._on_gpus.append((group, i))
                update = gpu_state.update_for(param, group.grads[i], *group.settings[:2])
                self.delegated.append((update, group.states[i]))
            else:
                self._unready.append((group, i))
        # Each pair has a non-contiguous weight, and the copy of it that the kernel updates.
        self.copied_weights: list[tuple[Tensor, Tensor]] = []

    @property
    def needs_preparing(self) -> bool:
        return bool(self._unready or self._delegated or self._on_gpus)

    @property
    def has_unready_tensors(self) -> bool:
        return bool(self._unready)

    @property
    def has_other_writes(self) -> bool:
        """Whether the step writes anything outside its batch."""
        return bool(self.delegated or self.copied_weights)

    @property
    def params(self) -> list[Tensor]:
        """After `prepare`, these are in the order of the batch."""
        return [param for group in self._groups for param in group.params]

    def gradients(self) -> tuple[list[Tensor], list[Any]]:
        """Returns every parameter that the step updates, and this rank's part of its gradient."""
        return self.params, [grad for group in self._groups for grad in group.grads]

    def delegated_names(self) -> list[str]:
        return [group.describe(i) for group, i, _ in self._delegated]

    def state_bytes_on_a_gpu(self) -> int:
        """Counts the state of the kernel's parameters that something has moved off the host."""
        states = (group.states[i] or {} for group, i in self._unready)
        parts = (shards.local(v) for s in states for key, v in s.items() if key in schema.KEYS)
        return sum(part.nbytes for part in parts if isinstance(part, Tensor) and part.is_cuda)

    def check_copyable(self) -> None:
        for group in self._groups:
            for i, weight in enumerate(group.weights):
                if not (weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()):
                    raise group.error(i, "bf16_copy needs contiguous float32 parameters on the CPU")

    def _collect(self) -> list[tuple[_GroupPlan, int]]:
        self.batch = _core.Batch(self._takes_strided)
        return [(group, i) for group in self._groups for i in group.add_to(self.batch)]

    def prepare(self, store: Store, profile: Profile, latch: FailureLatch) -> None:
        """Creates or converts the state that the step needs. An error changes nothing."""
        for group, i in self._unready:
            weight = group.weights[i]
            group.restride(i, self.batch)
            if group.weights[i] is not weight:
                self.copied_weights.append((weight, group.weights[i]))
        places = [*self._unready, *((group, i) for group, i, _ in self._delegated)]
        states = store.prepare([group.wanted(i) for group, i in places], profile)

        latch.begin_writes()
        for (group, i), state in zip(places, states, strict=True):
            group.install(i, state, self._state)
        latch.end_writes()

        self.delegated += [(delegated, group.states[i]) for group, i, delegated in self._delegated]
        others = [*self._on_gpus, *((group, i) for group, i, _ in self._delegated)]
        for group, i in sorted(others, key=lambda place: -place[1]):
            group.remove(i)
        for group, i in self._collect() if self._unready else ():
            raise group.error(i, "its memory or that of its state cannot be read through DLPack")


Plan = ReadyPlan | FullPlan


def ready_plan(groups: list[Group], state: States) -> ReadyPlan | None:
    """Returns None unless every tensor is ready and every hyperparameter is a built-in value."""
    if type(state) is not defaultdict:
        return None
    batch = _core.ready_batch(groups, state, shards.PLAIN_TYPES)
    return None if batch is None else ReadyPlan(batch)
