"""hostadam changes a ZeRO optimizer by giving that one object a subclass of its class."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


class Mixin(_Base):  # type: ignore[misc]
    """Overrides methods of a ZeRO optimizer, whose attributes it uses as its own."""

    @classmethod
    def add_to(cls, zero: Any) -> None:
        kind = type(zero)
        zero.__class__ = type(kind.__name__, (cls, kind), {"__module__": kind.__module__})
        cls.set_up(zero)

    def set_up(self) -> None:
        """Takes the place of a constructor."""
