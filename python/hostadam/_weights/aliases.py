"""Decides which weights an update may be left pending on.

That is safe only if each way to a weight's memory leads through a tensor that can be watched.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from hostadam._torch import holders, layouts, shards, watching


class Ways(NamedTuple):
    """The tensors that lead to a step's weights, and the weights that something else leads to."""

    tensors: list[Tensor]
    # These are positions among the step's parameters.
    unwatched: list[int]


def _address(weight: Tensor) -> int | None:
    return None if layouts.unreadable(weight) else weight.data_ptr()


class Aliases:
    """A record of where one optimizer's weights were at its last step, and who else has them."""

    def __init__(self) -> None:
        self._addresses: dict[int, int | None] = {}
        self.unwatched, self._has_new_shards = 0, False
        self._fsdp2: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def follow(self, params: Iterable[Tensor]) -> None:
        """Takes notice of the optimizer's parameters, after they have changed."""
        params, known = [p for p in params if not nn.parameter.is_lazy(p)], self._addresses
        self._addresses = {id(p): known.get(id(p)) or _address(shards.local(p)) for p in params}
        self._has_new_shards = any(
            shards.is_dtensor(p) and id(p) not in self._fsdp2 for p in params
        )

    def find(self, params: list[Tensor]) -> Ways:
        """A program that has moved a weight since the last step may be about to do so again."""
        # This walks the whole heap, which a job without overlap never needs.
        if self._has_new_shards:
            self._has_new_shards = False
            self._fsdp2.update(watching.fsdp2_records())
        tensors, unwatched = list(params), []
        weights = list(map(shards.local, params))
        storages = list(map(holders.storage_id, weights))
        known: defaultdict[int, set[int]] = defaultdict(set)
        for param, weight, storage in zip(params, weights, storages, strict=True):
            known[storage].add(holders.tensor_id(weight))
            if weight is not param:
                flat = watching.fsdp2_flat_shards(self._fsdp2.get(id(param)), storage)
                known[storage].update(map(holders.tensor_id, flat))
                tensors += [weight, *flat]
        sent = holders.storages_sent_to_other_processes()
        for i, (param, weight, storage) in enumerate(zip(params, weights, storages, strict=True)):
            last, self._addresses[id(param)] = self._addresses.get(id(param)), weight.data_ptr()
            has_aliases = holders.others_with_the_storage(weight) >= len(known[storage])
            is_lent = storage in sent or holders.is_lent_outside_torch(weight)
            if has_aliases or is_lent or last != weight.data_ptr():
                unwatched.append(i)
        self.unwatched = len(unwatched)
        return Ways(tensors, unwatched)
