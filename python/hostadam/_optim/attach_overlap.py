"""The part of `attach` that concerns overlap."""

from hostadam._optim.adam import Adam
from hostadam._overlap.cuda_graphs import before_capture as before_cuda_graph_capture
from hostadam._overlap.executor import Overlap
from hostadam._overlap.gradient_operators import OffloadedGradient
from hostadam._overlap.guard import disarm_all as stop_watching_weights
from hostadam._overlap.guard import wait_for_all as wait_for_overlapped_updates
from hostadam._overlap.replicas import add as add_replicas
from hostadam._overlap.replicas import is_replicated

__all__ = [
    "OffloadedGradient",
    "add_replicas",
    "before_cuda_graph_capture",
    "is_replicated",
    "stop_watching_weights",
    "wait_for_overlapped_updates",
]


def is_overlapping(optimizer: Adam) -> bool:
    return isinstance(optimizer._runner.executor, Overlap)


def follow_groups(optimizer: Adam) -> None:
    """Tells the optimizer that a framework has put other parameters into its groups."""
    optimizer._runner.bind(optimizer)


def expect_micro_batches(optimizer: Adam, count: int) -> None:
    """Says before a backward how many the step has, if this is its last, and otherwise 0."""
    if isinstance(executor := optimizer._runner.executor, Overlap):
        executor.expect_micro_batches(count)
