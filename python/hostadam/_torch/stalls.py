"""Measures how long the GPU has nothing to do because a call of ours blocks the host.

The host's own clock cannot tell, since the GPU may still be working off its queue meanwhile. So an
event goes into the stream before the call and another after it, during a few steps only.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch

CAUSES = GRADIENTS, UPDATE = "gradients", "update"

_Function = TypeVar("_Function", bound=Callable[..., Any])

# It is None while nothing is measured.
_spans: list[tuple[str, Any, Any]] | None = None
_timing_threads: set[int] = set()


def timed(cause: str) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def measure(*args: Any, **kwargs: Any) -> Any:
            if (spans := _spans) is None or (thread := threading.get_ident()) in _timing_threads:
                return function(*args, **kwargs)
            # An event would become a part of a CUDA graph that is being captured.
            if torch.cuda.is_current_stream_capturing():
                return function(*args, **kwargs)
            stream = torch.cuda.current_stream()
            before = stream.record_event(torch.cuda.Event(enable_timing=True))
            _timing_threads.add(thread)
            try:
                result = function(*args, **kwargs)
            finally:
                _timing_threads.discard(thread)
            spans.append((cause, before, stream.record_event(torch.cuda.Event(enable_timing=True))))
            return result

        return measure  # type: ignore[return-value]

    return decorate


def start() -> None:
    global _spans
    _spans = []


def stop() -> dict[str, float] | None:
    """Returns the seconds of each cause since the start, or None if they were not measured."""
    global _spans
    spans, _spans = _spans, None
    seconds: dict[str, float] = Counter()  # type: ignore[assignment]
    for cause, before, after in spans or ():
        after.synchronize()
        seconds[cause] += before.elapsed_time(after) / 1000
    return None if spans is None else seconds


def discard() -> None:
    global _spans
    _spans = None
