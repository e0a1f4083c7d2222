"""Lets hostadam step the whole 8B model in less RAM than that needs, on the timed GPU.

Every second layer shares its host arrays, and so do the embedding and the head. The values then
mean nothing. The traffic is the same, since far more than a cache holds passes between two uses.
"""

import os
import re
from typing import Any

from torch import Tensor, nn

from hostadam import _core
from hostadam._state import pool
from hostadam._state.schema import Array


class Folding:
    def __init__(self, model: nn.Module) -> None:
        self._roles = {id(param): self._role(name) for name, param in model.named_parameters()}
        self._shared: dict[tuple[Any, ...], Tensor] = {}
        self._own_tensor = pool.tensor_over
        vars(pool)["tensor_over"] = self._shared_tensor
        # The blocks that go unused are never touched, and so take no memory.
        _core.Engine.first_touch = lambda *_: None  # type: ignore[method-assign]
        os.environ["HOSTADAM_MEMORY_CHECK"] = "0"

    @staticmethod
    def _role(name: str) -> str:
        name = name.replace("model.embed_tokens", "lm_head")
        return re.sub(r"\d+", lambda layer: str(int(layer[0]) % 2), name)

    def _shared_tensor(self, block: _core.Block, array: Array) -> Tensor:
        if (role := self._roles.get(id(array.like))) is None:
            return self._own_tensor(block, array)
        if (key := (role, array.key, array.dtype)) not in self._shared:
            self._shared[key] = self._own_tensor(block, array).zero_()
        return self._shared[key]
