"""hostadam changes a ZeRO optimizer by giving that one object a subclass of its class."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.deepspeed.releases import STAGE_1_AND_2, STAGE_3

_Base: Any = object
_Method = TypeVar("_Method", bound=Callable[..., Any])
MODULES = {
    STAGE_1_AND_2: "deepspeed.runtime.zero.stage_1_and_2",
    STAGE_3: "deepspeed.runtime.zero.stage3",
}


@functools.cache
def row(class_name: str, method: str) -> table.Patch:
    target, reason = f"{class_name}.{method}", "to step one engine on hostadam"
    return table.uses(MODULES[class_name], target, reason, Feature.ZERO)


def overrides(*class_names: str) -> Callable[[_Method], _Method]:
    """Lists a mixin's method in the patch table, by default for both of ZeRO's optimizers."""

    def decorate(method: _Method) -> _Method:
        for class_name in class_names or MODULES:
            row(class_name, method.__name__)
        vars(method)["is_override"] = True
        return method

    return decorate


class Mixin(_Base):  # type: ignore[misc]
    """A set of overrides for a ZeRO optimizer, whose attributes it uses as its own."""

    @classmethod
    def lacks_in(cls, zero: Any) -> str | None:
        """Names a method that this mixin would override, and that the optimizer does not have."""
        methods = (item for base in cls.__mro__ for item in vars(base).items())
        overriding = (name for name, method in methods if hasattr(method, "is_override"))
        return next((name for name in overriding if not hasattr(zero, name)), None)

    @classmethod
    def add_to(cls, zero: Any) -> None:
        kind = type(zero)
        zero.__class__ = type(kind.__name__, (cls, kind), {"__module__": kind.__module__})
        cls.set_up(zero)

    def set_up(self) -> None:
        """Takes the place of a constructor."""
