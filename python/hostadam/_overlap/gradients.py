"""One parameter's gradient after it has moved to the host."""

from typing import Any

import torch
from torch import Tensor

from hostadam import _core
from hostadam._state.schema import Array
from hostadam._state.store import Store
from hostadam._torch import layouts, shards

_aten = torch.ops.aten


class OffloadedGradient(Tensor):
    """Stands in `.grad`, so that clearing it and adding to it are seen, and other uses fail."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    slot: "Slot"

    @staticmethod
    def of(slot: "Slot", like: Tensor) -> "OffloadedGradient":
        stand_in: OffloadedGradient = Tensor._make_wrapper_subclass(
            OffloadedGradient,
            like.shape,
            layouts.dense_strides(like),
            dtype=like.dtype,
            device=like.device,
        )
        stand_in.slot = slot
        return stand_in

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedGradient(shape={list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first = args[0]
        if func is _aten.add_.Tensor and not kwargs and not isinstance(args[1], cls):
            if isinstance(args[1], Tensor) and args[1].shape == first.shape:
                first.slot.receive(args[1], first)
                return first
        elif func is _aten.zero_.default:
            first.slot.clear()
            return first
        elif func is _aten._foreach_zero_.default:
            for grad in first:
                grad.zero_()
            return None
        elif func in (_aten.detach.default, _aten.alias.default):
            return cls.of(first.slot, first)
        raise RuntimeError(
            f"hostadam: {func} cannot use this gradient, which overlap() has moved to the host. "
            "To clip, set the optimizer's max_grad_norm in place of clip_grad_norm_; its grad_norm "
            "has the norm. For a GradScaler or any other reader, call overlap(model, "
            "offload_gradients=False). Under DDP, give overlap() the wrapped model"
        )


def empty_gradient(like: Tensor) -> Tensor:
    """Returns an ordinary tensor with the layout and device of an OffloadedGradient."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


class Slot:
    """What overlap knows of one parameter's gradient."""

    def __init__(self, param: Tensor) -> None:
        self.param = param
        self.parked: _core.ParkedGradient | None = None
        self.stand_in: Tensor | None = None
        # A gradient that was added to the stand-in and has yet to be parked.
        self.received: Tensor | None = None
        # Since the gradient was last cleared, and the most that any step has seen.
        self.arrivals = 0
        self.most_arrivals = 0
        self.last_arrival = 0
        # What an early update assumed, until step() has checked it.
        self.early: tuple[Any, ...] | None = None

    def release_parameter(self) -> None:
        """Breaks the cycle through `.grad`, which Python's garbage collector cannot follow."""
        del self.param
        self.stand_in = None

    def stands_in(self, grad: Tensor | None) -> bool:
        if grad is self.stand_in:
            return grad is not None
        part = shards.local(grad)
        return isinstance(part, OffloadedGradient) and part.slot is self

    def receive(self, grad: Tensor, like: Tensor) -> None:
        if self.received is None:
            # A copy, since autograd may hand the same tensor to a node that overwrites it.
            self.received = empty_gradient(like).copy_(grad)
        else:
            self.received += grad

    def check_not_early(self, event: str) -> None:
        if self.early is not None:
            raise RuntimeError(
                f"hostadam: {event}, but with overlap(micro_batches=...) its update has already "
                "begun. Call step() after each set of micro-batches, or leave micro_batches out"
            )

    def clear(self) -> None:
        self.check_not_early("a gradient was cleared before its step()")
        self.received = None
        self.arrivals = 0
        if self.parked is not None:
            self.parked.accumulate = self.parked.holds_weight = False

    def is_ready_for(self, grad: Tensor) -> bool:
        """Whether the host tensor and the stand-in suit this gradient, its layout aside."""
        parked, stand_in = self.parked, self.stand_in
        if parked is None or stand_in is None or stand_in.dtype != grad.dtype:
            return False
        if stand_in.device != grad.device:
            return False
        held = parked.tensor.dtype
        return held == torch.float32 or (held == grad.dtype and not parked.accumulate)

    def make_room(self, grad: Tensor, store: Store) -> None:
        """A sum is kept in fp32, and a single gradient as it came. Nothing may be in flight."""
        weight, old = shards.local(self.param), self.parked
        sums = old is not None and old.accumulate
        array = Array("gradient", weight, torch.float32 if sums else grad.dtype)
        if old is None or not (old.tensor.shape == weight.shape and array.is_met_by(old.tensor)):
            (tensor,) = store.allocate([array], zeroed=not sums)
            if old is not None and sums:
                tensor.copy_(old.tensor)
            self.parked = _core.ParkedGradient(tensor)
            self.parked.accumulate = sums
        stand_in = OffloadedGradient.of(self, grad)
        self.stand_in = shards.sharded_like(self.param, stand_in)
