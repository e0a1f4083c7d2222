"""Keeps DeepSpeedCPUAdam from compiling its kernel while an engine may still replace it.

The optimizer stays DeepSpeed's own. Wherever hostadam does not take it over, it compiles at its
first use and then works as it always does.
"""

import functools
import sys
from typing import Any

from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.patching import Function

_CPU_ADAM = "deepspeed.ops.adam.cpu_adam"
_BUILDER = table.uses(_CPU_ADAM, "CPUAdamBuilder", "to put off the compilation", Feature.TAKEOVER)


class _DeferredOp:
    """The stand-in for both the op's builder and the op that it loads."""

    def __init__(self, make_builder: Function) -> None:
        self._make_builder = make_builder
        self._creation: tuple[Any, ...] = ()

    def load(self) -> "_DeferredOp":
        return self

    def create_adam(self, *arguments: Any) -> None:
        self._creation = arguments

    def destroy_adam(self, optimizer_id: int) -> None:
        if "_op" in vars(self):
            self._op.destroy_adam(optimizer_id)

    @functools.cached_property
    def _op(self) -> Any:
        op = self._make_builder().load()
        op.create_adam(*self._creation)
        self.create_adam = op.create_adam  # type: ignore[method-assign]
        return op

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._op, name)


@table.wraps(_CPU_ADAM, "DeepSpeedCPUAdam.__init__", "to put off its compilation", Feature.TAKEOVER)
def _construct(initialize: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if type(optimizer) is sys.modules[_CPU_ADAM].DeepSpeedCPUAdam:
        with _BUILDER.wrapped(_DeferredOp):
            initialize(optimizer, *args, **kwargs)
    else:
        initialize(optimizer, *args, **kwargs)
