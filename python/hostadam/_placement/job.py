"""A training job and its machine, as the cost model sees them."""

import math
from typing import NamedTuple

import torch

SHARDINGS = ("ddp", "fsdp", "zero1", "zero2", "zero3")
_USUAL_VOCABULARY = 128_000
_MATRICES_IN_A_LAYER = 7
# A usual language model has 12 * width**2 parameters in each of width / 128 layers.
_SQUARES_IN_A_LAYER, _WIDTH_A_LAYER = 12, 128


def _usual_width(params: int) -> float:
    return float((params * _WIDTH_A_LAYER / _SQUARES_IN_A_LAYER) ** (1 / 3))


class Model:
    """The shape of a model. `tensors` has the elements of each, in the order of the forward.

    The largest is usually the embedding. If it `is_tied`, backward holds two gradients for it.
    """

    def __init__(
        self,
        tensors: list[int],
        dtype: str,
        is_tied: bool = False,
        width: int | None = None,
        layers: int | None = None,
    ) -> None:
        self.tensors, self.dtype, self.is_tied = tensors, dtype, is_tied
        self.torch_dtype: torch.dtype = getattr(torch, dtype)
        self.params, self.largest = sum(tensors), max(tensors)
        self.next_largest = max((size for size in tensors if size < self.largest), default=0)
        self.width = width or _usual_width(self.params)
        self.layers = layers or self.width / _WIDTH_A_LAYER

    @staticmethod
    def of_size(params: int, dtype: str) -> "Model":
        """Returns a language model of the usual proportions."""
        width = _usual_width(params)
        embedding = math.ceil(min(_USUAL_VOCABULARY * width, params / 3))
        count = math.ceil(_MATRICES_IN_A_LAYER * width / _WIDTH_A_LAYER)
        matrices = [(params - embedding + i) // count for i in range(count)]
        return Model([embedding, *matrices], dtype)


class Machine(NamedTuple):
    """One host with one rank for each GPU. The defaults are a desktop with a 4090 on PCIe 4."""

    gpus: int = 1
    # These are achieved rates, in bytes a second. The link has its rate in each direction.
    host_bandwidth: float = 60e9
    link_bandwidth: float = 25e9
    gpu_bandwidth: float = 1000e9
    gpu_flops: float = 140e12


class Job(NamedTuple):
    """A job that trains every parameter, with gradient checkpointing and clipping."""

    model: Model
    machine: Machine = Machine()
    sharding: str = "ddp"
    # Each rank has this many tokens in a micro-batch, and this many micro-batches in a step.
    tokens: int = 2048
    micro_batches: int = 8

    @property
    def accumulates(self) -> bool:
        return self.micro_batches > 1

    @property
    def width(self) -> int:
        """The bytes of one weight."""
        return self.model.torch_dtype.itemsize

    @property
    def zero_stage(self) -> int:
        """It is 0 outside DeepSpeed."""
        return int(self.sharding[-1]) if self.sharding.startswith("zero") else 0

    @property
    def gradients_can_leave(self) -> bool:
        """DDP's buckets keep the gradients on the GPU, and DeepSpeed moves them itself."""
        return self.sharding == "fsdp" or (self.sharding, self.machine.gpus) == ("ddp", 1)

    def _share(self, from_stage: int) -> float:
        stage = 3 if self.sharding == "fsdp" else self.zero_stage
        return self.model.params / (self.machine.gpus if stage >= from_stage else 1)

    @property
    def state_elements(self) -> float:
        """This and the next two are what each rank holds."""
        return self._share(from_stage=1)

    @property
    def gradient_elements(self) -> float:
        return self._share(from_stage=2)

    @property
    def weight_elements(self) -> float:
        return self._share(from_stage=3)
