"""Finds what a job had on a GPU when it ran out of memory. The error's traceback keeps it alive."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hostadam._advice import front_ends, meta_parameters
from hostadam._advice.card import Card
from hostadam._optim import attach
from hostadam._torch import shards, traces

# torch's message rounds its figures by less than this factor.
_ROUNDING = 1.01


class Stage(enum.Enum):
    """One part of a job, whose value says in a message when the error came."""

    LOADING = " while the model was being loaded"
    FORWARD = " in a forward"
    BACKWARD = " in backward"
    STEP = " in the optimizer"
    OTHER = ""


def nbytes(tensors: Iterable[Tensor]) -> int:
    """Counts this rank's part of each tensor once."""
    parts = map(shards.local, {id(tensor): tensor for tensor in tensors}.values())
    return sum(part.numel() * part.element_size() for part in parts)


def _is_a(value: object, kind: Any) -> bool:
    """isinstance could run the code of a proxy among a frame's variables."""
    return issubclass(type(value), kind)


def _module_being_loaded(frame: FrameType) -> nn.Module | None:
    model = frame.f_locals.get("model") if frame.f_code.co_name == "from_pretrained" else None
    return model if _is_a(model, nn.Module) else traces.module_being_placed(frame)


def _stage(frames: list[FrameType]) -> Stage:
    """The innermost decides, since Lightning runs the forward within the optimizer's step."""
    if any(map(traces.runs_backward, frames)):
        return Stage.BACKWARD
    for frame in reversed(frames):
        owner = frame.f_locals.get("self")
        if _module_being_loaded(frame) is not None:
            return Stage.LOADING
        if _is_a(owner, nn.Module):
            return Stage.FORWARD
        if _is_a(owner, Optimizer):
            return Stage.STEP
    return Stage.OTHER


def _parameters(module: nn.Module) -> list[Tensor]:
    return [param for param in module.parameters() if not nn.parameter.is_lazy(param)]


class Wreck:
    """The models and the optimizers of one GPU, and the bytes that each of their parts took."""

    def __init__(self, card: Card, frames: list[FrameType]) -> None:
        self.card, self.stage, self._frames = card, _stage(frames), frames
        self._device = torch.device("cuda", card.number)
        # These are by id. The first had reached the GPU, and the second were meant to.
        self._resident: dict[int, Tensor] = {}
        self._absent: dict[int, Tensor] = {}
        self.modules: list[nn.Module] = []
        self._find_the_models()
        self.params = [*self._resident.values(), *self._absent.values()]
        self.trained = [param for param in self.params if param.requires_grad]
        self.front_end = front_ends.in_use(frames, self.modules)
        self.ours = list(filter(self.params_of, attach.live_optimizers()))
        self.others = self._find_the_other_optimizers()
        self.ddp = [m for m in self.modules if isinstance(m, DistributedDataParallel)]

        self.weight_bytes = nbytes(self.params)
        self.resident_weight_bytes = nbytes(self._resident.values())
        self.bucket_bytes = nbytes(p for m in self.ddp for p in m.parameters() if p.requires_grad)
        self.gradient_bytes = self.gradients_of(self.trained) + self.bucket_bytes
        if any(getattr(module, "gradient_as_bucket_view", False) for module in self.ddp):
            self.gradient_bytes = max(self.gradient_bytes - self.bucket_bytes, self.bucket_bytes)
        # These are copies of the weights that only an optimizer has, as under DeepSpeed.
        stepped = [p for one in (*self.ours, *self.others) for p in self.params_of(one)]
        self.master_bytes = nbytes(p for p in stepped if id(p) not in self._resident)
        self.state_bytes = sum(map(self.state_of, (*self.ours, *self.others))) + self.master_bytes
        known = self.resident_weight_bytes + self.gradient_bytes + self.state_bytes
        self.other_bytes = max(card.allocated - known, 0)

    def _find_the_models(self) -> None:
        modules = traces.live_modules()
        children = {id(child) for module in modules for child in module.children()}
        running = {id(frame.f_locals.get("self")) for frame in self._frames}
        loading = {id(_module_being_loaded(frame)) for frame in self._frames}
        left_out = meta_parameters.left_by_a_device_map(modules)
        for model in (module for module in modules if id(module) not in children):
            parts, params = list(model.modules()), _parameters(model)
            here = [param for param in params if param.device == self._device]
            elsewhere = [param for param in params if not param.is_cuda]
            absent = [param for param in elsewhere if id(param) in left_out]
            if self.stage is Stage.LOADING and loading & set(map(id, parts)):
                absent = elsewhere
            elif running & set(map(id, parts)) and self._has_been_moved_off(params):
                here, absent = params, []
            if here or absent:
                self.modules += parts
                self._resident.update({id(param): param for param in here})
                self._absent.update({id(param): param for param in absent})

    def _has_been_moved_off(self, params: list[Tensor]) -> bool:
        """Lightning moves a model to the CPU before it passes the error on. One that is larger
        than all that was allocated has been there all along."""
        is_off = not any(param.is_cuda for param in params)
        return is_off and nbytes(params) <= _ROUNDING * self.card.allocated

    def _find_the_other_optimizers(self) -> list[Any]:
        """A wrapper has the parameters of an optimizer that was built before it."""
        seen = {id(param) for optimizer in self.ours for param in self.params_of(optimizer)}
        found = []
        built = [one for one in traces.instances(Optimizer) if "param_groups" in vars(one)]
        for optimizer in built:
            if params := set(map(id, self.params_of(optimizer))) - seen:
                seen |= params
                found.append(optimizer)
        return found

    def params_of(self, optimizer: Any) -> list[Tensor]:
        """Returns those of its parameters that were on this GPU."""
        params = (param for group in optimizer.param_groups for param in group["params"])
        return [p for p in params if id(p) in self._resident or p.device == self._device]

    def gradients_of(self, params: Iterable[Tensor]) -> int:
        grads = (param.grad for param in params if param.grad is not None)
        return nbytes(grad for grad in grads if not isinstance(grad, attach.OffloadedGradient))

    def state_of(self, optimizer: Any) -> int:
        """Another optimizer's state was beside its weights, even if both have been moved since."""
        is_ours = attach.ours(optimizer) is not None
        return nbytes(
            value
            for param in self.params_of(optimizer)
            for value in optimizer.state.get(param, {}).values()
            if isinstance(value, Tensor) and (value.is_cuda or not (is_ours or param.is_cuda))
        )

    def tensors_in_frames(self) -> Iterator[Tensor]:
        """Yields the frames' variables, and the values of a batch or an output among them."""
        for frame in self._frames:
            for variable in list(frame.f_locals.values()):
                is_batch = _is_a(variable, dict) or type(variable).__name__ == "BatchEncoding"
                batch: Mapping[Any, Any] = variable if is_batch else {None: variable}
                yield from (v for v in batch.values() if type(v) is Tensor and not v.is_nested)
