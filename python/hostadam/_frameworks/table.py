"""The table of every function of another library that hostadam replaces for the whole process.

A row is applied once its module has been imported, by someone else. A patch that cannot be applied
never breaks that import, and is reported as soon as an optimizer or the takeover needs it.
"""

import enum
import functools
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hostadam._frameworks import imports
from hostadam._frameworks.patching import Function, around

_log = logging.getLogger("hostadam")


class When(enum.Enum):
    """A patch waits for the first optimizer, unless it has to act before one exists."""

    IMPORT = "at import"
    FIRST_OPTIMIZER = "with the first optimizer"
    TAKEOVER = "with enable() or hostadam run"


class Status(enum.Enum):
    WAITING = "waiting"
    APPLIED = "applied"
    MISSING = "MISSING in this release"


class Patch:
    """One row. `install` is given the object that has the target, and the target's name."""

    def __init__(
        self,
        module: str,
        target: str,
        reason: str,
        when: When,
        install: Callable[[Any, str], object],
    ) -> None:
        self.module, self.target, self.reason, self.when = module, target, reason, when
        self._install = install
        self.status = Status.WAITING
        self._is_scheduled = self._is_reported = False

    def schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            imports.when_imported(self.module, self._apply)

    def _apply(self, module: ModuleType) -> None:
        *path, name = self.target.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            getattr(owner, name)
        except AttributeError:
            self.status = Status.MISSING
            if _reached != {When.IMPORT}:
                self.report_a_miss()
            return
        self._install(owner, name)
        self.status = Status.APPLIED

    def report_a_miss(self) -> None:
        if self.status is Status.MISSING and not self._is_reported:
            self._is_reported = True
            _log.warning(
                "hostadam: this release has no %s.%s, which hostadam patches %s",
                *(self.module, self.target, self.reason),
            )


PATCHES: list[Patch] = []
_reached = {When.IMPORT}


def _add(patch: Patch) -> None:
    PATCHES.append(patch)
    if patch.when in _reached:
        patch.schedule()


def wraps(
    module: str, target: str, reason: str, when: When = When.FIRST_OPTIMIZER
) -> Callable[[Function], Function]:
    """Adds a row whose wrapper is the decorated function. That gets the original first, and must
    leave other optimizers to it.

    Args:
        target: a name in the module, such as "function" or "Class.method".
        reason: completes "hostadam patches it ...", and begins with "to".
    """

    def decorate(wrapper: Function) -> Function:
        _add(Patch(module, target, reason, when, lambda o, n: around(o, n)(wrapper)))
        return wrapper

    return decorate


def extends(
    module: str, target: str, reason: str, when: When = When.FIRST_OPTIMIZER
) -> Callable[[Function], Function]:
    """Adds a row that calls the decorated function with the target, for it to change."""

    def decorate(extend: Function) -> Function:
        _add(Patch(module, target, reason, when, lambda o, n: extend(getattr(o, n))))
        return extend

    return decorate


def apply(when: When) -> None:
    """Applies the rows that have waited for this moment, and reports each patch that is missing."""
    _reached.add(when)
    for patch in PATCHES:
        if patch.when in _reached:
            patch.schedule()
            patch.report_a_miss()


def apply_all() -> None:
    for when in When:
        apply(when)
