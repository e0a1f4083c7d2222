"""The table of every function of another library that hostadam replaces.

A row is applied while its feature is on, once someone else has imported its module. A row that
cannot be applied never breaks that import. It is reported as soon as an optimizer or the takeover
exists, and a feature that would be wrong without it is turned off.
"""

import contextlib
import enum
import functools
import logging
import sys
from collections.abc import Callable, Set
from pathlib import Path
from types import ModuleType
from typing import Any

from hostadam import _core, _features
from hostadam._features import Feature
from hostadam._frameworks import imports, patching
from hostadam._frameworks.patching import Function, Undo

_Block = contextlib.AbstractContextManager[None]
_log = logging.getLogger("hostadam")


class Status(enum.Enum):
    """The state of a row."""

    WAITING = "waiting"
    APPLIED = "applied"
    MISSING = "MISSING in this release"


class Patch:
    """One row. `install` is given the object that has the target and the target's name.

    A row without `install` is only checked, and its user replaces the target for one block.
    """

    def __init__(
        self,
        module: str,
        target: str,
        reason: str,
        feature: Feature,
        needed_for: Feature | None,
        install: Callable[[Any, str], Undo] | None = None,
    ) -> None:
        self.module, self.target, self.reason, self.feature = module, target, reason, feature
        self._needed_for, self._install = needed_for, install
        self.status = Status.WAITING
        self._undo: Undo | None = None
        self._complaint: str | None = None
        self._is_scheduled = False
        PATCHES.append(self)
        self.update()

    def update(self) -> None:
        """Applies or removes the row, according to whether its feature is on."""
        if self.feature not in _on:
            if self.status is Status.APPLIED:
                self.status = Status.WAITING
                if self._undo is not None:
                    self._undo()
        elif self.status is Status.WAITING and not self._is_scheduled:
            self._is_scheduled = True
            imports.when_imported(self.module, self._apply)
            imports.when_imported(self.module.partition(".")[0], self._look_for_the_module)
        if self._complaint is not None and _on != {Feature.NAMES}:
            _log.warning("hostadam: %s", self._complaint)
            self._complaint = None

    def _find(self) -> tuple[Any, str]:
        *path, name = self.target.split(".")
        owner = functools.reduce(getattr, path, sys.modules[self.module])
        getattr(owner, name)
        return owner, name

    def _apply(self, _: ModuleType) -> None:
        self._is_scheduled = False
        if self.feature not in _on:
            return
        try:
            owner, name = self._find()
        except (AttributeError, KeyError):
            self._fail("this release has no")
            return
        try:
            self._undo = self._install and self._install(owner, name)
        except Exception as error:
            self._fail(f"{error!r} came from changing")
        else:
            self.status = Status.APPLIED

    def _look_for_the_module(self, package: ModuleType) -> None:
        """A module that has been renamed would never be imported, and the row would wait for it."""
        folders = [
            Path(folder) for folder in getattr(package, "__path__", ()) if Path(folder).is_dir()
        ]
        paths = [folder.joinpath(*self.module.split(".")[1:]) for folder in folders]
        is_there = any(path.is_dir() or any(path.parent.glob(f"{path.name}.*")) for path in paths)
        if paths and not is_there and self.module not in sys.modules:
            self._fail("this release has no")

    def _fail(self, cause: str) -> None:
        if self.status is Status.MISSING:
            return
        self.status = Status.MISSING
        self._complaint = (
            f"{cause} {self.module}.{self.target}, which hostadam patches {self.reason}"
        )
        if self._needed_for is not None:
            self._complaint += f", so {self._needed_for.value} is off"
            _features.unavailable.add(self._needed_for)
            with contextlib.suppress(_core.PartialStep):
                _core.await_every_update()
        self.update()

    def replaced(self, value: Any, on: Any = None) -> _Block:
        """Replaces the target for the length of a block, or only that of the instance `on`."""
        return self._for_a_block(patching.replaced, value, on)

    def wrapped(self, wrapper: Function) -> _Block:
        """Wraps the target for the length of a block, on the calling thread."""
        return self._for_a_block(patching.wrapped, wrapper, None)

    def _for_a_block(self, change: Callable[..., _Block], value: Any, on: Any) -> _Block:
        try:
            owner, name = self._find()
        except (AttributeError, KeyError):
            self._fail("this release has no")
            return contextlib.nullcontext()
        return change(owner if on is None else on, name, value)


PATCHES: list[Patch] = []
_on: Set[Feature] = {Feature.NAMES}


def wraps(
    module: str,
    target: str,
    reason: str,
    feature: Feature = Feature.OPTIMIZER,
    needed_for: Feature | None = None,
) -> Callable[[Function], Function]:
    """Adds a row whose wrapper is the decorated function. That gets the original first, and must
    leave other optimizers, and the arguments that it does not know, to it.

    Args:
        target: a name in the module, such as "function" or "Class.method".
        reason: completes "hostadam patches it ...", and begins with "to".
        feature: is the one that has to be on.
        needed_for: is the feature that could give a wrong result without this row.
    """

    def decorate(wrapper: Function) -> Function:
        install = functools.partial(patching.around, wrapper=wrapper)
        Patch(module, target, reason, feature, needed_for, install)
        return wrapper

    return decorate


def extends(
    module: str, target: str, reason: str, feature: Feature = Feature.OPTIMIZER
) -> Callable[[Function], Function]:
    """Adds a row that gives the target to the decorated function, which returns its undoing."""

    def decorate(extend: Function) -> Function:
        Patch(module, target, reason, feature, None, lambda o, n: extend(getattr(o, n)))
        return extend

    return decorate


def uses(
    module: str,
    target: str,
    reason: str,
    feature: Feature = Feature.OPTIMIZER,
    needed_for: Feature | None = None,
) -> Patch:
    """Adds a row for a target that is replaced only for a block, or for one object."""
    return Patch(module, target, reason, feature, needed_for)


def features_on() -> Set[Feature]:
    return _on


def switch(features: Set[Feature]) -> None:
    """Turns just these features on. Choosing hostadam by name always is, once it is imported."""
    global _on
    _on = {Feature.NAMES, *features}
    for patch in PATCHES:
        patch.update()
