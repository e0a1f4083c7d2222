"""A training job and its machine, as the cost model sees them."""

import dataclasses
import math
from typing import NamedTuple

import torch

SHARDINGS = ("ddp", "fsdp", "zero1", "zero2", "zero3")
_USUAL_VOCABULARY = 128_000
_MATRICES_IN_A_LAYER = 7
# A usual language model has 12 * width**2 parameters in each of width / 128 layers.
_SQUARES_IN_A_LAYER, _WIDTH_A_LAYER = 12, 128
# The rows and the columns of such a layer's matrices add up to this many widths.
_SIDES_IN_A_LAYER = 19
# Quantized weights share scales, which take about this much for each weight.
_SCALE_BITS = 0.25
# At its peak, transformers' loss holds three fp32 copies of the logits.
_LOGIT_BYTES = 12
# A layer that is recomputed holds about this many vectors of the model's width for each token.
_VECTORS_IN_A_LAYER = 40
# A rank's Python, libraries and data take about this much RAM.
_PROCESS_BYTES = 2 << 30


def _usual_width(params: int) -> float:
    return float((params * _WIDTH_A_LAYER / _SQUARES_IN_A_LAYER) ** (1 / 3))


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """The model that adapters are added to. Its matrices have `bits` bits if it is quantized."""

    model: "Model"
    bits: float | None = None

    @property
    def nbytes(self) -> float:
        model, width = self.model, self.model.torch_dtype.itemsize
        if self.bits is None:
            return width * model.params
        # The embedding and the head are not quantized.
        plain = min(model.vocabulary * model.width * (2 - model.is_tied), model.params)
        return width * plain + (self.bits + _SCALE_BITS) / 8 * (model.params - plain)


class Model:
    """The shape of what trains. `tensors` has the elements of each, in the order of the forward.

    The largest is usually the embedding. If it `is_tied`, backward holds two gradients for it.
    `vocabulary` is the number of logits for a token, and `sides` has the rows plus the columns
    of each matrix that LoRA would adapt.
    """

    def __init__(
        self,
        tensors: list[int],
        dtype: str,
        is_tied: bool = False,
        width: int | None = None,
        layers: int | None = None,
        vocabulary: int = 0,
        sides: list[int] | None = None,
        frozen: Frozen | None = None,
    ) -> None:
        self.tensors, self.dtype, self.is_tied = tensors, dtype, is_tied
        self.torch_dtype: torch.dtype = getattr(torch, dtype)
        self.params, self.largest = sum(tensors), max(tensors)
        self.next_largest = max((size for size in tensors if size < self.largest), default=0)
        self.width = width or _usual_width(self.params)
        self.layers = layers or self.width / _WIDTH_A_LAYER
        self.vocabulary, self.sides, self.frozen = vocabulary, sides or [], frozen

    @staticmethod
    def of_size(params: int, dtype: str) -> "Model":
        """Returns a language model of the usual proportions."""
        width = _usual_width(params)
        embedding = math.ceil(min(_USUAL_VOCABULARY * width, params / 3))
        count = math.ceil(_MATRICES_IN_A_LAYER * width / _WIDTH_A_LAYER)
        matrices = [(params - embedding + i) // count for i in range(count)]
        sides = [math.ceil(_SIDES_IN_A_LAYER * width / _MATRICES_IN_A_LAYER)] * count
        vocabulary = round(embedding / width)
        return Model([embedding, *matrices], dtype, vocabulary=vocabulary, sides=sides)

    def with_lora(self, rank: int, bits: float | None = None) -> "Model":
        """Returns adapters for all of its linear layers. PEFT keeps them in float32."""
        if not self.sides:
            raise ValueError("the model has no linear layer for LoRA to adapt")
        return Model([rank * side for side in self.sides], "float32", frozen=Frozen(self, bits))

    @property
    def network(self) -> "Model":
        """The model whose layers the tokens pass through."""
        return self.frozen.model if self.frozen else self


class Machine(NamedTuple):
    """One host with one rank for each GPU. The rates are a desktop's with a 4090 on PCIe 4."""

    gpus: int = 1
    # These are achieved rates, in bytes a second. The link has its rate in each direction.
    host_bandwidth: float = 60e9
    link_bandwidth: float = 25e9
    gpu_bandwidth: float = 1000e9
    gpu_flops: float = 140e12
    # These are the bytes of each GPU and of the host. A unified memory gives its size to both.
    gpu_memory: float = math.inf
    host_memory: float = math.inf
    is_unified: bool = False


class Job(NamedTuple):
    """A job with gradient checkpointing and clipping."""

    model: Model
    machine: Machine = Machine()
    sharding: str = "ddp"
    # Each rank has this many tokens in a micro-batch, and this many micro-batches in a step.
    tokens: int = 2048
    micro_batches: int = 8
    # These replace the estimates below.
    given_activations: int | None = None
    given_host_headroom: int | None = None

    @property
    def activation_bytes(self) -> float:
        """Each layer's input is kept, beside the logits or else the inside of one layer."""
        if self.given_activations is not None:
            return self.given_activations
        network = self.model.network
        vector = network.width * network.torch_dtype.itemsize
        passing = max(_LOGIT_BYTES * network.vocabulary, _VECTORS_IN_A_LAYER * vector)
        return self.tokens * (network.layers * vector + passing)

    @property
    def host_headroom(self) -> int:
        """The RAM for the processes, and for the copy of the trained weights that a save makes."""
        if self.given_host_headroom is not None:
            return self.given_host_headroom
        return self.width * self.model.params + self.machine.gpus * _PROCESS_BYTES

    @property
    def accumulates(self) -> bool:
        return self.micro_batches > 1

    @property
    def width(self) -> int:
        """The bytes of one trained weight."""
        return self.model.torch_dtype.itemsize

    @property
    def zero_stage(self) -> int:
        """It is 0 outside DeepSpeed."""
        return int(self.sharding[-1]) if self.sharding.startswith("zero") else 0

    @property
    def gradients_can_leave(self) -> bool:
        """DDP's buckets keep the gradients on the GPU, and DeepSpeed moves them itself."""
        return self.sharding == "fsdp" or (self.sharding, self.machine.gpus) == ("ddp", 1)

    def _shards(self, from_stage: int) -> int:
        stage = 3 if self.sharding == "fsdp" else self.zero_stage
        return self.machine.gpus if stage >= from_stage else 1

    @property
    def state_elements(self) -> float:
        """This and the next two are what each rank holds."""
        return self.model.params / self._shards(from_stage=1)

    @property
    def gradient_elements(self) -> float:
        return self.model.params / self._shards(from_stage=2)

    @property
    def weight_bytes(self) -> float:
        frozen = self.model.frozen.nbytes if self.model.frozen else 0
        return (self.width * self.model.params + frozen) / self._shards(from_stage=3)
