"""Loaded state that still lives in the caller's tensors.

Copying a checkpoint into the pool at once would hold it twice for as long as the caller keeps the
dictionary. So a large one is borrowed, and moves a chunk at a time at the next step, when the
caller has usually let go. The caller's tensors are never written by a step.
"""

from collections import deque
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from hostadam import _shards, _state
from hostadam._pool import Placement, Pool

CHUNK_BYTES = 64 << 20


class _Loan(NamedTuple):
    placement: Placement
    lender: Tensor
    version: int

    @property
    def is_current(self) -> bool:
        """False once someone has put another tensor in the state."""
        state, array, alias = self.placement
        return state.get(array.key) is alias and _shards.mismatch(alias, array.like) is None


class Loans:
    def __init__(self) -> None:
        self._open: deque[_Loan] = deque()

    def __bool__(self) -> bool:
        return bool(self._open)

    def borrow(self, state: _state.State, array: _state.Array, lender: Tensor) -> None:
        # `.data` counts its versions apart, so that edits to our state are not the lender's.
        lender = _shards.local(lender)
        state[array.key] = _shards.sharded_like(array.like, _shards.local_array(lender.data))
        placement = Placement(state, array, state[array.key])
        self._open.append(_Loan(placement, lender, lender._version))

    @property
    def nbytes(self) -> int:
        return sum(loan.placement.array.nbytes for loan in self._open)

    def check(self) -> None:
        if any(loan.lender._version != loan.version and loan.is_current for loan in self._open):
            raise RuntimeError(
                "hostadam: the tensors given to load_state_dict() were modified before this "
                "optimizer's first step, perhaps by another optimizer that shares them; "
                "load a copy.deepcopy() of the dictionary instead"
            )

    def settle(self, pool: Pool) -> None:
        """Moves everything into the pool."""
        self.check()
        while self._open:
            count, nbytes = 0, 0
            for loan in self._open:
                nbytes += loan.placement.array.nbytes
                if count and nbytes > CHUNK_BYTES:
                    break
                count += 1
            chunk = [loan.placement for loan in islice(self._open, count) if loan.is_current]
            pool.place(chunk, alone=True)
            del chunk
            for _ in range(count):
                self._open.popleft()
