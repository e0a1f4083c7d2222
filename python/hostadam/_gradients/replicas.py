"""Which parameters DDP replicates. It reduces their `.grad` in place when backward ends, so their
gradients cannot leave the device before that."""

import weakref
from collections import Counter
from collections.abc import Iterable

from torch import Tensor

_wrappers_by_id: Counter[int] = Counter()


def add(wrapper: object, params: Iterable[Tensor]) -> None:
    """The wrapper keeps the parameters alive, so their ids are valid for as long as it lives."""
    ids = Counter(map(id, params))
    _wrappers_by_id.update(ids)
    weakref.finalize(wrapper, _wrappers_by_id.__isub__, ids).atexit = False


def is_replicated(param: Tensor) -> bool:
    return id(param) in _wrappers_by_id
