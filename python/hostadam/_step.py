"""One step: from parameter groups to a single native call."""

from collections.abc import Iterator, MutableMapping
from itertools import islice
from operator import is_
from typing import Any

import torch
from torch import Tensor

from hostadam import _core, _options, _state, _tensors
from hostadam._options import Group


class _GroupWork:
    """The parameters of one group that have a gradient, each once."""

    def __init__(self, index: int, group: Group) -> None:
        self.index = index
        self.group = group
        self.options = _options.kernel_options(group, index)
        self.amsgrad = _options.flag("amsgrad", group["amsgrad"])
        self.states: list[Any] = []
        self.select(group["params"])

    def select(self, params: list[Tensor]) -> None:
        self.params, self.grads = _core.with_gradients(params)
        self.weights = self.params.copy()

    def error(self, i: int, cause: object) -> ValueError:
        name = _tensors.describe(self.group, self.index, self.params[i])
        return ValueError(f"hostadam cannot update {name}: {cause}")


class Step:
    """Construction checks every tensor and writes nothing; `run` does the rest.

    Most steps go straight to the engine. Only a tensor that it leaves out, because it is new, has
    gaps or has foreign state, is looked at here.
    """

    def __init__(self, groups: list[Group], state: MutableMapping[Tensor, Any]) -> None:
        self._state = state
        self._works = [_GroupWork(index, group) for index, group in enumerate(groups)]
        self._find_states()
        self._unfit = list(self._gather())
        for work, i in self._unfit:
            try:
                _tensors.check_pair(work.weights[i], work.grads[i])
                if work.states[i] is not None:
                    _state.check(work.states[i], work.weights[i])
            except ValueError as error:
                raise work.error(i, error) from None

    @property
    def grads(self) -> list[Tensor]:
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
        self._batch = _core.Batch()
        for work in self._works:
            for i in self._batch.add(
                work.weights, work.grads, work.states, work.options, work.amsgrad
            ):
                yield work, i

    def _prepare(self, engine: _core.Engine) -> None:
        placements = []
        for work, i in self._unfit:
            param = work.params[i]
            strides = _tensors.dense_strides(param)
            work.weights[i] = _tensors.restrided(param, strides)
            work.grads[i] = _tensors.restrided(work.grads[i], strides)
            # A draft, so that a failed allocation leaves the optimizer as it was.
            draft = work.states[i] = dict(work.states[i] or {})
            draft["step"] = _state.counter(draft.get("step", 0))
            for key in _state.array_keys(param, draft, work.amsgrad):
                if key not in draft or not _state.is_usable(draft[key], key, param):
                    source = _state.source_of(draft, key)
                    placements.append(_state.Placement(draft, key, param, source))
        _state.place(placements, engine)

        for work, i in self._gather():
            raise work.error(i, "its memory or that of its state cannot be read through DLPack")
        for work, i in self._unfit:
            self._state.setdefault(work.params[i], {}).update(work.states[i])

    def run(self, engine: _core.Engine, grad_multiplier: float) -> None:
        if self._unfit:
            self._prepare(engine)
        self._batch.run(engine, grad_multiplier)
        for work, i in self._unfit:
            if work.weights[i] is not work.params[i]:
                work.params[i].data.copy_(work.weights[i])
        for work in self._works:
            torch.autograd.graph.increment_version(work.params)
