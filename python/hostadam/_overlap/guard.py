"""Makes torch wait for a tensor that the background is still updating.

A function mode sees every torch call on the thread that stepped, and waits by address, so views and
aliases count too. A hook on all modules covers extensions that read a layer's weights directly, and
is where the mode is taken off again: torch puts a mode back after each of its own calls.
"""

import atexit
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hostadam import _core
from hostadam._overlap.gradient_operators import OffloadedGradient
from hostadam._torch import watching

_PROPERTIES = (
    "shape dtype device ndim layout grad grad_fn requires_grad is_leaf is_cuda is_cpu nbytes"
)
_METHODS = "size dim numel stride element_size is_contiguous is_floating_point"
_READS_NO_VALUE = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [Tensor.grad.__set__]  # type: ignore[union-attr]
)
# No mode is active within these, and checkpointing runs forwards there.
_BACKWARDS = frozenset([Tensor.backward, torch.autograd.backward, torch.autograd.grad])
# These use their children's weights in native code, or on threads of their own.
_UNWATCHED = (torch.jit.ScriptModule, nn.DataParallel)
# In evaluation these leave their fast path while a mode is active, which changes their results.
_MODE_SENSITIVE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()


class Guard(TorchFunctionMode):
    def __init__(self, background: _core.Background) -> None:
        self._background = background
        self._await_tensors = background.await_tensors
        self._thread: int | None = None
        self._hook: Any = None
        self._unreported: _core.PartialStep | None = None
        _guards.add(self)
        # torch warns that the hook also runs for a compiled module's wrapper, which does no harm.
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global")

    def stats(self, engine: _core.Engine) -> dict[str, float]:
        return {
            "background_seconds": engine.background_seconds.update,
            "seconds_waited_for_weights": self._background.seconds_for_weights,
            "seconds_waited_for_gradients": self._background.seconds_for_gradients,
            "peak_bytes_in_flight": self._background.peak_bytes_in_flight,
        }

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in _READS_NO_VALUE:
            if func in _BACKWARDS:
                self._background.await_update()
            elif opaque := self._await_tensors(args, kwargs):
                self._await_wrapped(opaque)
        return func(*args, **kwargs) if kwargs else func(*args)

    def _await_wrapped(self, tensors: list[Tensor]) -> None:
        """These have no address of their own, but may lead to tensors that have one."""
        for tensor in tensors:
            if isinstance(tensor, OffloadedGradient):
                continue
            if (parts := watching.tensors_within(tensor)) is None:
                self._background.await_update()
            elif parts:
                self._await_wrapped(self._await_tensors(parts, None) or [])

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        needs_it_all = isinstance(module, _UNWATCHED) or (
            not module.training and isinstance(module, _MODE_SENSITIVE)
        )
        if params := watching.own_parameters(module):
            self._await_wrapped(self._await_tensors(params, None) or [])
        # The wait above may have ended the update. The mode would then only slow later calls.
        if needs_it_all or not self._background.is_updating:
            self.wait_and_disarm()

    def arm(self) -> None:
        """The mode goes beneath any that a `with` block will pop."""
        modes = [mode for mode in watching.take_function_modes() if mode is not self]
        modes.insert(modes.count(watching.default_device_mode()), self)
        watching.put_function_modes(modes)
        self._thread = threading.get_ident()
        if self._hook is None:
            self._hook = nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def wait(self) -> None:
        """Waits for the whole update. It is safe on any thread, and in a signal handler."""
        self._background.await_update()

    def finish(self) -> None:
        """Also waits for the gradients that are on their way to the host."""
        self._background.await_all()

    def wait_and_disarm(self) -> None:
        try:
            self.wait()
        finally:
            modes = watching.take_function_modes()
            watching.put_function_modes([mode for mode in modes if mode is not self])
            # The hook has to stay until it has taken the mode off the thread that stepped.
            if self._hook is not None and self._thread == threading.get_ident():
                hook, self._hook = self._hook, None
                hook.remove()
        error, self._unreported = self._unreported, None
        if error is not None:
            raise error

    def release_tensors(self) -> None:
        """Finishes the work of an optimizer that has been dropped, and so frees its tensors.

        A finalizer calls this, which can neither raise nor safely change torch's stack of modes.
        The next forward does both.
        """
        try:
            self._background.await_all()
        except _core.PartialStep as error:
            self._unreported = error.with_traceback(None)
            self._background.await_all()


def wait_for_all() -> None:
    for guard in list(_guards):
        guard.wait()


def disarm_all() -> None:
    if _guards:
        for guard in list(_guards):
            guard.wait_and_disarm()


def finish_all() -> None:
    for guard in list(_guards):
        guard.finish()


atexit.register(finish_all)
os.register_at_fork(before=finish_all)
