"""One step: from parameter groups to a single native call."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from itertools import islice, repeat
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hostadam import _core, _moments, _options, _shards, _state, _tensors
from hostadam._options import Group
from hostadam._pool import Placement, Pool
from hostadam._stats import StepTimes

if TYPE_CHECKING:
    from hostadam._overlap.schedule import Overlap

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Copy(NamedTuple):
    """Asks for the new fp32 weights in another dtype too, as DeepSpeedCPUAdam's `bf16_copy` does.

    `before(param, start, count)` gives the CPU tensor to write a piece to, and
    `after(param, start, count, piece)` is told when it is written.
    """

    piece_numel: int
    before: Callable[[Tensor, int, int], Tensor]
    after: Callable[[Tensor, int, int, Tensor], object]
    clear_grads: bool = False


class GroupSettings(NamedTuple):
    """A group's hyperparameters as they are now, in the form that `Batch.add` takes."""

    options: _core.Options
    amsgrad: bool
    state_dtype: _core.StateDType

    @staticmethod
    def of(group: Group, index: int) -> "GroupSettings":
        return GroupSettings(
            _options.kernel_options(group, index),
            _options.flag("amsgrad", group["amsgrad"]),
            getattr(_core.StateDType, _moments.of_group(group)),
        )


class _GroupWork:
    """The parameters of one group that have a gradient, each once."""

    def __init__(self, index: int, group: Group) -> None:
        self.index = index
        self.group = group
        self.settings = GroupSettings.of(group, index)
        self.states: list[Any] = []
        self.select(group["params"])

    def select(self, params: list[Tensor]) -> None:
        self.params, self.grads = _core.with_gradients(params)
        self.weights = self.params.copy()
        self._plain = set(map(type, self.params)).issubset(_PLAIN_TYPES) or not any(
            map(_shards.is_dtensor, self.params)
        )

    def take_local_parts(self) -> None:
        if not self._plain:
            self.weights = list(map(_shards.local, self.params))
            self.grads = list(map(_shards.local_grad, self.params, self.grads))

    def add_to(self, batch: _core.Batch) -> list[int]:
        states = self.states if self._plain else list(map(_shards.local_state, self.states))
        return batch.add(self.weights, self.grads, states, *self.settings)

    @property
    def state_dtype(self) -> str:
        return _moments.of_group(self.group)

    def error(self, i: int, cause: object) -> ValueError:
        name = _tensors.describe(self.group, self.index, self.params[i])
        return ValueError(f"hostadam cannot update {name}: {cause}")


class ReadyStep:
    """The usual step, which native code has read whole from the groups and the state.

    It makes the same update as `Step`, at little more than half the fixed cost.
    """

    is_torn = False

    def __init__(self, batch: _core.Batch) -> None:
        self._batch = batch

    @property
    def params(self) -> list[Tensor]:
        return self._batch.weights()

    @property
    def grads(self) -> list[Any]:
        return self._batch.grads()

    def run(
        self,
        pool: Pool,
        grad_multiplier: float,
        int_steps: bool,
        copy: Copy | None,
        times: StepTimes,
    ) -> int:
        batch = self._batch
        torch._C._increment_version(batch.weights())
        times.calls.append(batch.run(pool.engine, grad_multiplier))
        return batch.elements


def plan(
    groups: list[Group],
    state: MutableMapping[Tensor, Any],
    overlap: "Overlap | None",
    copy: Copy | None,
) -> "ReadyStep | Step":
    """Checks every tensor of a step and writes nothing."""
    if overlap is None and copy is None and type(state) is defaultdict:
        batch = _core.ready_batch(groups, state, _PLAIN_TYPES)
        if batch is not None:
            return ReadyStep(batch)
    with torch.no_grad():
        return Step(groups, state, overlap)


class Step:
    """Construction checks every tensor and writes nothing; `run` does the rest.

    Most tensors go straight to the engine. Only one that it leaves out, because it is new, has a
    layout that the engine cannot walk or has foreign state, is looked at here.
    """

    def __init__(
        self, groups: list[Group], state: MutableMapping[Tensor, Any], overlap: "Overlap | None"
    ) -> None:
        self._state = state
        self._overlap = overlap
        # Set while an exception, such as Ctrl-C, would leave some of the step's writes undone.
        self.is_torn = False
        self._works = [_GroupWork(index, group) for index, group in enumerate(groups)]
        self._find_states()
        for work in self._works:
            work.take_local_parts()
            if overlap is not None:
                work.grads = list(
                    map(overlap.resolve, work.params, work.grads, repeat(work.settings))
                )
        self._unfit = list(self._gather())
        for work, i in self._unfit:
            try:
                grad = work.grads[i]
                is_parked = isinstance(grad, _core.ParkedGradient)
                if is_parked and grad.holds_weight:
                    raise ValueError("its state was replaced after its early update")
                _tensors.check_pair(work.weights[i], grad.tensor if is_parked else grad, is_parked)
                _moments.check_shardable(work.params[i], work.state_dtype)
                if work.states[i] is not None:
                    _state.check(work.states[i], work.params[i])
            except ValueError as error:
                raise work.error(i, error) from None

    @property
    def params(self) -> list[Tensor]:
        return [param for work in self._works for param in work.params]

    @property
    def grads(self) -> list[Any]:
        return [grad for work in self._works for grad in work.grads]

    def _find_states(self) -> None:
        # Hashing a tensor calls Python code. Usually the state is in the order of the parameters,
        # which needs no hash and also proves that none is listed twice.
        keys, values = iter(self._state), iter(self._state.values())
        for work in self._works:
            count = len(work.params)
            work.states = list(islice(values, count))
            in_order = list(map(is_, islice(keys, count), work.params))
            if len(in_order) < count or not all(in_order):
                work.select(list(dict.fromkeys(work.params)))
                work.states = list(map(self._state.get, work.params))

    def _gather(self) -> Iterator[tuple[_GroupWork, int]]:
        self._batch = _core.Batch(takes_strided=self._overlap is None)
        for work in self._works:
            for i in work.add_to(self._batch):
                yield work, i

    def _prepare(self, pool: Pool, int_steps: bool) -> None:
        placements = []
        for work, i in self._unfit:
            param = work.params[i]
            strides = _tensors.dense_strides(work.weights[i])
            if isinstance(grad := work.grads[i], _core.ParkedGradient):
                work.grads[i] = _core.ParkedGradient(_tensors.restrided(grad.tensor, strides))
            else:
                work.grads[i] = _tensors.restrided(grad, strides)
            if not self._batch.takes_as_strided(work.weights[i], work.grads[i]):
                work.weights[i] = _tensors.restrided(work.weights[i], strides)
            # A draft, so that a failed allocation leaves the optimizer as it was.
            draft = work.states[i] = _moments.recoded(work.states[i] or {}, param, work.state_dtype)
            draft["step"] = _state.counter(draft.get("step", 0), int_steps, param)
            for array in _state.arrays(param, draft, work.settings.amsgrad, work.state_dtype):
                if array.key in draft and array.is_met_by(draft[array.key]):
                    draft[array.key] = _shards.in_form_for(array.like, draft[array.key])
                else:
                    placements.append(Placement(draft, array, _state.source_of(draft, array.key)))
        pool.place(placements)

        self.is_torn = True
        for work, i in self._unfit:
            state = self._state.setdefault(work.params[i], {})
            state.clear()
            state.update(work.states[i])
            work.states[i] = state
        self.is_torn = False
        for work, i in self._gather():
            raise work.error(i, "its memory or that of its state cannot be read through DLPack")

    def _check_copyable(self) -> None:
        for work in self._works:
            for i, weight in enumerate(work.weights):
                if not (weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()):
                    raise work.error(i, "bf16_copy needs contiguous float32 parameters on the CPU")

    def _run_in_pieces(
        self, engine: _core.Engine, grad_multiplier: float, copy: Copy, times: StepTimes
    ) -> None:
        for index, param in enumerate(self.params):
            total = _shards.local(param).numel()
            for start in range(0, total, copy.piece_numel):
                count = min(copy.piece_numel, total - start)
                piece = copy.before(param, start, count)
                if piece.shape != (count,):
                    raise ValueError(f"a piece of {count} has shape {list(piece.shape)}")
                arguments = engine, grad_multiplier, index, start, piece, copy.clear_grads
                times.calls.append(self._write(self._batch.run_piece, *arguments))
                copy.after(param, start, count, piece)
        self._batch.advance()

    def _write(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """A native call after which more is to be written. It fails cleanly, or says otherwise."""
        was_torn, self.is_torn = self.is_torn, True
        try:
            return call(*arguments)
        except Exception:
            self.is_torn = was_torn
            raise

    @torch.no_grad()
    def run(
        self,
        pool: Pool,
        grad_multiplier: float,
        int_steps: bool,
        copy: Copy | None,
        times: StepTimes,
    ) -> int:
        """Returns how many elements it updated."""
        if copy is not None:
            self._check_copyable()
        if self._unfit:
            if self._overlap is not None:
                self._overlap.background.await_all()
            self._prepare(pool, int_steps)
        # Non-contiguous weights that the engine cannot walk, and the copies that it updates.
        pairs = [(_shards.local(work.params[i]), work.weights[i]) for work, i in self._unfit]
        pairs = [(weight, dense) for weight, dense in pairs if dense is not weight]

        if self._overlap is not None:
            self._write(self._overlap.submit, self._batch, self.params, grad_multiplier)
        # Before a plain step, which is then one last call that Ctrl-C cannot cut short.
        for work in self._works:
            torch.autograd.graph.increment_version(work.params)
        if copy is not None:
            self._run_in_pieces(pool.engine, grad_multiplier, copy, times)
        elif self._overlap is None:
            run = functools.partial(self._batch.run, pool.engine, grad_multiplier)
            times.calls.append(self._write(run) if pairs else run())
        for weight, dense in pairs:
            if self._overlap is not None:
                self._overlap.background.await_update()
            weight.data.copy_(dense)
        self.is_torn = False
        return self._batch.elements
