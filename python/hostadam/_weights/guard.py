"""Makes torch wait for a tensor that any optimizer of the process is updating in the background.

The tensors themselves make their users wait (`pending.py`). Two things reach further. A function
mode sees every torch call on a thread that has stepped, and waits by address. A hook on all modules
covers extensions that read a layer's weights directly. The hook also takes the mode off again,
since torch puts a mode back after each of its own calls.
"""

import atexit
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from hostadam import _core
from hostadam._torch import stalls, watching
from hostadam._weights import pending

# No mode is active within these, and checkpointing runs forwards there.
_BACKWARDS = frozenset([Tensor.backward, torch.autograd.backward, torch.autograd.grad])
# These use their children's weights in native code, or on threads of their own.
_UNWATCHED = (torch.jit.ScriptModule, nn.DataParallel)
# In evaluation these leave their fast path while a mode is active, which changes their results.
_MODE_SENSITIVE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_await_every_update = stalls.timed(stalls.UPDATE)(_core.await_every_update)


class Guard(TorchFunctionMode):
    """The function mode, of which the process has one."""

    def __init__(self) -> None:
        # Each thread that has stepped keeps a hook of its own, which takes its mode off again.
        self._hooks: dict[threading.Thread, RemovableHandle] = {}
        self._unreported: _core.PartialStep | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _BACKWARDS:
            _await_every_update()
        elif func not in watching.READS_NO_VALUE:
            pending.wait_for_updates_of(args, kwargs)
        return func(*args, **kwargs) if kwargs else func(*args)

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        # Compiled code has waited before it starts, but may find another thread's hook.
        if torch.compiler.is_compiling():
            return
        if isinstance(module, _UNWATCHED) or (
            not module.training and isinstance(module, _MODE_SENSITIVE)
        ):
            _core.await_every_update()
        pending.settle(watching.own_parameters(module))
        self.rest_if_idle()

    def arm(self, queue: _core.Background, tensors: Iterable[Tensor]) -> None:
        """Watches these tensors of the queue's update, and this thread's calls.

        The mode goes beneath any that a `with` block will pop.
        """
        pending.watch(queue, tensors)
        modes = [mode for mode in watching.take_function_modes() if mode is not self]
        modes.insert(modes.count(watching.default_device_mode()), self)
        watching.put_function_modes(modes)
        if (thread := threading.current_thread()) not in self._hooks:
            # OptimizedModule.__call__ warns that the hook also runs for it, which does no harm.
            warnings.filterwarnings("ignore", watching.GLOBAL_HOOK_WARNING)
            self._hooks[thread] = register_module_forward_pre_hook(self._before_forward)

    def rest_if_idle(self) -> None:
        """Stops watching this thread if no update is pending, since the mode slows every call."""
        pending.release_if_idle()
        ended = [thread for thread in list(self._hooks) if not thread.is_alive()]
        if self._hooks and not _core.is_any_updating():
            modes = watching.take_function_modes()
            watching.put_function_modes([mode for mode in modes if mode is not self])
            for thread in (threading.current_thread(), *ended):
                if (hook := self._hooks.pop(thread, None)) is not None:
                    hook.remove()
        if (error := self._unreported) is not None:
            self._unreported = None
            raise error

    def wait_and_rest(self) -> None:
        try:
            _await_every_update()
        finally:
            self.rest_if_idle()

    def release(self, background: _core.Background) -> None:
        """Finishes the work of an optimizer that has been dropped, and so frees its tensors.

        A finalizer calls this, which can neither raise nor safely change torch's stack of modes.
        The next forward does both.
        """
        try:
            background.await_all()
        except _core.PartialStep as error:
            self._unreported = error.with_traceback(None)
            background.await_all()
        pending.release_if_idle()


GUARD = Guard()

atexit.register(_core.await_everything)
os.register_at_fork(before=_core.await_everything)
