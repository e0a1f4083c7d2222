from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

SCALE_ELEMENTS: int

class OutOfMemory(MemoryError): ...
class PartialStep(RuntimeError): ...

class Block:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Options:
    def __init__(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled_weight_decay: bool,
        maximize: bool,
        bias_correction: bool,
        seed: int,
    ) -> None: ...
    def validate(self) -> None: ...

class StateDType:
    float32: StateDType
    bfloat16: StateDType
    int8: StateDType

class StepSeconds:
    waiting: float
    copy_in: float
    update: float
    copy_out: float

class Engine:
    def __init__(
        self, num_threads: int, cpus: Sequence[int] = ..., numa_node: int = -1
    ) -> None: ...
    def sums_of_squares(self, tensors: list[Tensor], /) -> list[float | None]: ...
    def first_touch(self, blocks: Sequence[Block], /) -> None: ...
    def take_warnings(self) -> list[str]: ...
    @property
    def num_threads(self) -> int: ...
    @property
    def staging_bytes(self) -> int: ...
    @property
    def isa(self) -> str: ...

class Batch:
    def add(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        states: list[dict[str, Any] | None],
        options: Options,
        amsgrad: bool,
        state_dtype: StateDType,
        /,
    ) -> list[int]: ...
    def run(self, engine: Engine, grad_multiplier: float, /) -> StepSeconds: ...
    def run_piece(
        self,
        engine: Engine,
        grad_multiplier: float,
        index: int,
        start: int,
        copy: Tensor,
        clear_grad: bool,
        /,
    ) -> StepSeconds: ...
    def advance(self) -> None: ...
    @property
    def elements(self) -> int: ...

def allocate_blocks(sizes_bytes: Sequence[int], numa_node: int = -1) -> list[Block]: ...
def convert_int8(
    wide: tuple[Tensor, ...], narrow: tuple[Tensor, ...], to_int8: bool, /
) -> None: ...
def is_pooled(address: int, /) -> bool: ...
def with_gradients(params: Iterable[Tensor], /) -> tuple[list[Tensor], list[Tensor]]: ...
def available_isas() -> list[str]: ...
def notify_exit() -> None: ...
