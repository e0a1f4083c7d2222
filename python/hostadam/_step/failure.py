"""The one record of a step or a load that has been left half done."""

from collections.abc import Callable
from typing import Any, NoReturn

from hostadam import _core

_PARTIAL = "the step failed with only some tensors updated"


class FailureLatch:
    """A mark that makes the optimizer refuse to step or save until a state dict is loaded."""

    def __init__(self) -> None:
        self._reason: str | None = None
        # This is set in advance, so that Ctrl-C cannot come between a write and its record.
        self._is_half_done = False

    @property
    def reason(self) -> str | None:
        return self._reason or (_PARTIAL if self._is_half_done else None)

    def set(self, reason: str) -> None:
        self._reason = self._reason or reason

    def reset(self) -> None:
        self._reason, self._is_half_done = None, False

    def check(self) -> None:
        if self._reason is not None or self._is_half_done:
            raise RuntimeError(
                f"hostadam: weights and state no longer match, because {self.reason}; "
                "load a checkpoint of both to continue"
            )

    def begin_writes(self) -> None:
        """From here to `end_writes`, any exception leaves the step half done."""
        self._is_half_done = True

    def end_writes(self) -> None:
        self._is_half_done = False

    def write(self, native_call: Callable[..., Any], *arguments: Any) -> Any:
        """Runs one of several writes of a step, the last of which `end_writes` must follow.

        A native call that raises anything but PartialStep has written nothing.
        """
        was_half_done, self._is_half_done = self._is_half_done, True
        try:
            return native_call(*arguments)
        except Exception:
            self._is_half_done = was_half_done
            raise

    def reraise(self, error: BaseException) -> NoReturn:
        """Records an exception that has ended a step, if the step had begun to write."""
        if isinstance(error, _core.PartialStep):
            self.set(str(error))
        elif self._is_half_done:
            self.set(reason := f"{_PARTIAL}: {error!r}")
            if isinstance(error, Exception):
                raise _core.PartialStep(reason) from error
        raise error
