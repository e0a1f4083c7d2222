"""CUDA graphs read and write GPU memory with no torch call that overlap could watch.

A graph also owns the memory of its outputs, whoever holds a reference to it. The trees behind
`torch.compile(mode="reduce-overhead")` free a gradient at the next compiled call, and
`make_graphed_callables` overwrites it at the next replay. Both capture a graph before their first
gradient, so from the first capture on, each gradient is copied on the GPU before it is downloaded.
"""

import torch
from torch import Tensor

from hostadam import _core

_has_captured = False


def safe_to_download(grad: Tensor) -> Tensor:
    """Returns the gradient in memory that stays as it is for as long as a reference is held."""
    return grad.clone() if _has_captured and grad.is_cuda else grad


def is_capturing() -> bool:
    return _has_captured and torch.cuda.is_current_stream_capturing()


def note_cuda_graph_capture() -> None:
    global _has_captured
    _has_captured = True
    # By default, a wait for an event on any other thread invalidates a capture.
    _core.await_everything()
