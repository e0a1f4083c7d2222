"""Acting on a module once someone else has imported it.

`hostadam run` loads this file at the start of every Python process. So it imports nothing that
Python has not loaded already: `typing` and `importlib.util` would take 10 ms.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[ModuleType], object]


class _Watcher:
    """An import finder that finds nothing itself, and sees the end of the imports it waits for."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Action]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """A wrapper around a module's loader that runs the waiting actions after it."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        _act_on(module.__name__, module)


_watcher = _Watcher()


def _act_on(name: str, module: ModuleType) -> None:
    for action in _watcher.waiting.pop(name, ()):
        action(module)


def _watch_the_end_of(spec: Any) -> None:
    """This import is past the finders. At its end, Python clears a flag on the module's spec."""

    class Watched(type(spec)):  # type: ignore[misc]
        """The spec's class, with a watch on the flag that importlib's _load_unlocked clears."""

        def __setattr__(self, key: str, value: Any) -> None:
            super().__setattr__(key, value)
            # An import that has failed has removed its module.
            if key == "_initializing" and not value and self.name in sys.modules:
                _act_on(self.name, sys.modules[self.name])

    spec.__class__ = Watched


def when_imported(name: str, action: Action) -> None:
    """Calls `action(module)` now or after the module's import, without ever importing it."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting.setdefault(name, []).append(action)
    if (module := sys.modules.get(name)) is None:
        return
    if getattr(module.__spec__, "_initializing", False):
        _watch_the_end_of(module.__spec__)
    else:
        _act_on(name, module)
