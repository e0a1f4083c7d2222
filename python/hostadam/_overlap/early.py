"""Updates that begin during the last backward, and the checks that step() makes of them.

Such an update cannot be taken back, and it has assumed that nothing changes before step(). So each
of its inputs is either compared at step() or hidden until then. State that the program could reach
in another way than through the optimizer cannot be hidden, and is updated at step().
"""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from hostadam import _core
from hostadam._options import Group
from hostadam._overlap.host_gradient import HostGradient
from hostadam._state import schema
from hostadam._step.plan import GroupSettings, States
from hostadam._torch import shards, watching

_STATE_USED = "the optimizer's state was used between backward and step()"

_log = logging.getLogger("hostadam")


def fail(event: str) -> NoReturn:
    raise RuntimeError(
        f"hostadam: {event}, but with overlap(micro_batches=...) the update has already begun. Do "
        "that before the last backward or after step(), or leave micro_batches out"
    )


def _checksum(weight: Tensor) -> list[Tensor]:
    """Sums the weight's bits by rows and by columns, on its device and with no large temporary."""
    bits = weight.detach().view(torch.int16 if weight.element_size() == 2 else torch.int32)
    flat = bits.as_strided((bits.numel(),), (1,))
    # An odd length lets a row's sum notice a change that every element shares, such as a negation.
    length = math.isqrt(flat.numel()) | 1
    if (rows := flat.numel() // length) < 16:
        return [flat.clone()]
    table = flat[: rows * length].view(rows, length)
    return [*(table.sum(dim, dtype=bits.dtype) for dim in (0, 1)), flat[rows * length :].clone()]


def _are_equal(before: list[Tensor], after: list[Tensor]) -> bool:
    """Each device is asked once for each dtype, and not once for each tensor."""
    pairs: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for old, new in zip(before, after, strict=True):
        pairs.setdefault((old.device, old.dtype), []).append((old, new))
    return all(torch.equal(*map(torch.cat, zip(*found, strict=True))) for found in pairs.values())


class _Hidden:
    """Takes the place of a state tensor that is already a step ahead of its weight."""

    def __getitem__(self, *_: Any) -> NoReturn:
        fail(_STATE_USED)

    __setitem__ = __getitem__

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name):
            raise AttributeError(name)
        return self[name]

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        fail(_STATE_USED)


_HIDDEN = _Hidden()


def _layout(weight: Tensor) -> tuple[Any, ...]:
    return weight.shape, weight.stride(), weight.dtype, weight.device


def _versions(arrays: schema.State) -> list[int | None]:
    return [watching.version(shards.local(array)) for array in arrays.values()]


class _Update(NamedTuple):
    """What one early update has assumed."""

    param: Tensor
    gradient: HostGradient
    settings: GroupSettings
    layout: tuple[Any, ...]
    checksum: list[Tensor]
    entry: schema.State
    steps: float
    arrays: schema.State
    versions: list[int | None]

    @property
    def has_begun(self) -> bool:
        """The native call marks the buffer, so Ctrl-C cannot leave this unknown."""
        return self.gradient.buffer.contents is _core.Contents.NEW_WEIGHT

    def reveal_state(self) -> None:
        self.entry.update({k: v for k, v in self.arrays.items() if self.entry.get(k) is _HIDDEN})

    def has_its_state(self, state: States) -> bool:
        entry = self.entry
        arrays = {key: value for key, value in entry.items() if key in schema.KEYS}
        return (
            state.get(self.param) is entry
            and arrays.keys() == self.arrays.keys()
            and all(value is _HIDDEN or value is self.arrays[key] for key, value in arrays.items())
            and _versions(self.arrays) == self.versions
            and entry.get("step") == self.steps
        )


class EarlyUpdates:
    """The updates of the present step that have begun."""

    def __init__(self, background: _core.Background) -> None:
        self._background = background
        self._updates: dict[int, _Update] = {}
        self._settings: dict[int, GroupSettings] = {}
        self._last_backward = -1
        self._has_logged = False

    def _begun(self) -> list[_Update]:
        return [update for update in self._updates.values() if update.has_begun]

    def __bool__(self) -> bool:
        return any(update.has_begun for update in self._updates.values())

    def includes(self, param: Tensor) -> bool:
        return (update := self._updates.get(id(param))) is not None and update.has_begun

    def start(
        self,
        param: Tensor,
        gradient: HostGradient,
        place: tuple[Group, int],
        entry: Any,
        values: Tensor,
        noise_key: int | None,
    ) -> bool:
        """Returns false, having done nothing, if this update has to wait for step()."""
        weight, (group, index) = shards.local(param), place
        if gradient.buffer.tensor.dtype not in (weight.dtype, torch.float32):
            return False
        if not (isinstance(entry, dict) and self._can_hide(entry)):
            return False
        if index not in self._settings:
            self._settings[index] = GroupSettings.of(group, index)
        batch, settings = _core.Batch(), self._settings[index]
        if batch.add([weight], [values], [shards.local_state(entry)], *settings.for_param(param)):
            return False
        arrays = {key: value for key, value in entry.items() if key in schema.KEYS}
        self._updates[id(param)] = _Update(
            *(param, gradient, settings, _layout(weight), _checksum(weight)),
            *(entry, float(entry["step"]), arrays, _versions(arrays)),
        )
        if not batch.submit_early(self._background, gradient.buffer, noise_key):
            return False
        entry.update(dict.fromkeys(arrays, _HIDDEN))
        self._finish_with_backward()
        return True

    def _can_hide(self, entry: schema.State) -> bool:
        if not any(watching.is_held_elsewhere(entry, key) for key in entry if key in schema.KEYS):
            return True
        if not self._has_logged:
            self._has_logged = True
            _log.warning(
                "hostadam: an update cannot start early while your program holds its state, for "
                "example in the result of state_dict(). It runs after step() instead"
            )
        return False

    def _finish_with_backward(self) -> None:
        """Once backward has returned, the loop may write to a weight that is still being read.

        The wait costs little, since the next forward needs all of this work done.
        """
        if (backward := watching.current_backward()) not in (-1, self._last_backward):
            self._last_backward = backward
            if not watching.is_in_nested_backward():
                watching.at_the_end_of_backward(self._background.await_all)

    def hidden_state(self) -> States:
        return {update.param: update.arrays for update in self._begun()}

    def check(
        self, groups: list[Group], state: States, gradient_of: Callable[[Tensor], Any]
    ) -> None:
        """Raises RuntimeError unless each update is what step() would do now. Only if they all
        are does it put the hidden state back."""
        self._settings.clear()
        if not (updates := self._begun()):
            return
        settings = [GroupSettings.of(group, index) for index, group in enumerate(groups)]
        now = {id(p): s for group, s in zip(groups, settings, strict=True) for p in group["params"]}
        for update in updates:
            if now.get(id(update.param)) != update.settings:
                fail("a hyperparameter was changed")
            if gradient_of(update.param) is not update.gradient:
                fail("a gradient was cleared or replaced before its step()")
            if not update.has_its_state(state):
                fail("the optimizer's state was changed")
            if _layout(shards.local(update.param)) != update.layout:
                fail("a weight was replaced")
        before = [part for update in updates for part in update.checksum]
        after = [part for update in updates for part in _checksum(shards.local(update.param))]
        if not _are_equal(before, after):
            fail("a weight was changed")
        for update in updates:
            update.reveal_state()

    def forget(self) -> None:
        self._updates.clear()
        self._settings.clear()
