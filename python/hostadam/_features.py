"""The features that rest on patches of other libraries."""

import enum


class Feature(enum.Enum):
    """One feature, whose value names it in messages."""

    NAMES = "choosing hostadam by name"
    OPTIMIZER = "the optimizer"
    TAKEOVER = "the takeover"
    TAKEN_OVER = "an optimizer that has been taken over"
    OFFLOAD = "offload_gradients"
    OVERLAP = "overlap"
    ZERO = "the step of a ZeRO engine"
    ZERO3_OVERLAP = "overlap under ZeRO-3"
    UNSCALING = "unscaling fp16 gradients within the update"


# A patch that each of these needs could not be applied, so it stays off in this process.
unavailable: set[Feature] = set()
