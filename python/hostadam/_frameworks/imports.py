"""Acting on a module once someone else has imported it. This file needs only the standard library,
because `hostadam run` loads it at the start of every Python process."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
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
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        for action in _watcher.waiting.pop(module.__name__, ()):
            action(module)
        catch_up()


_watcher = _Watcher()


def catch_up() -> None:
    """Acts on modules that were still being imported when they were asked for."""
    for name in list(_watcher.waiting):
        module = sys.modules.get(name)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            for action in _watcher.waiting.pop(name, ()):
                action(module)


def when_imported(name: str, action: Action) -> None:
    """Calls `action(module)` now or after the module's import, without ever importing it."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting.setdefault(name, []).append(action)
    catch_up()
