"""Leads the methods of a taken-over optimizer to the one of ours inside it.

The methods are wrapped on the classes, so that `super().step()` and a framework's subclass arrive
too. For any other instance a wrapper only passes the call on.
"""

import copyreg
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from hostadam._features import Feature
from hostadam._frameworks import patching, table
from hostadam._frameworks.patching import Function, Undo
from hostadam._optim import attach
from hostadam._optim.attach import Inner, inner_of
from hostadam._torch import hooks, private

# These are the attributes that a taken-over optimizer gains. GradScaler asks for the last one.
SHOWN = ("stats", "updated_elements", "_step_supports_amp_scaling")
# The wrappers of `step` that these packages make only pass the call on.
_PASSING_ON = ("torch", "accelerate", "hostadam")

_log = logging.getLogger("hostadam")
# This has how to take away each wrapper that is in force.
_wrappers: dict[Function, Undo] = {}


def layers_of(function: Any) -> Iterator[Any]:
    """Yields a function and those that it wraps, from the outside in."""
    while function is not None:
        yield (function := getattr(function, "__func__", function))
        function = getattr(function, "__dict__", {}).get("__wrapped__")


def package_of(function: Any) -> str:
    """`__module__` would not do, since a wrapper copies it."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _leads_to_us(step: Any) -> bool:
    for layer in layers_of(step):
        if package_of(layer) not in _PASSING_ON:
            return False
        if layer in _wrappers or package_of(layer) == "accelerate":
            return True
    return False


def class_name(optimizer: Any) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def give_back(inner: Inner, reason: str) -> None:
    owner, clips = inner.owner, inner.max_grad_norm is not None
    inner.move_out()
    loss = ", and max_grad_norm no longer applies" if clips else ""
    _log.warning("hostadam: gave %s back, because %s%s", class_name(owner), reason, loss)


def give_back_if_replaced(inner: Inner) -> None:
    """DeepSpeed's engine has been built around our update, so that one stays."""
    if attach.within(owner := inner.owner) is inner and not attach.is_driven(inner):
        is_own = getattr(step := owner.step, "__self__", owner) is owner
        if not (is_own and _leads_to_us(step) and _leads_to_us(type(owner).step)):
            give_back(inner, "its step() has been replaced")


@hooks.hooked_on_demand
def _update(self: Any, closure: Callable[[], Any] | None = None, grad_scale: float = 1.0) -> Any:
    loss, inner = None, inner_of(self)
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    try:
        if inner is not None:
            inner.update(grad_scale)
            return loss
    except ValueError as error:
        # Nothing has been written. The owner could not do what the user has asked of us, though.
        if inner is None or attach.is_driven(inner) or inner.max_grad_norm is not None:
            raise
        give_back(inner, str(error))
    own = (f for f in layers_of(type(self).step) if f not in _wrappers and not hooks.runs_hooks(f))
    next(own)(self)
    return loss


def _step(inner: Inner, original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not attach.is_driven(inner):
        has_more = len(args) > 1 or kwargs.keys() - {"closure"}
        if reason := "step() was given more than a closure" if has_more else inner.obstacle():
            give_back(inner, reason)
            return original(self, *args, **kwargs)
    return _update(self, *args, **kwargs)


def _state_dict(inner: Inner, _: Function, self: Any) -> dict[str, Any]:
    return hooks.saved_with_hooks(self, inner.state_dict)


def _load(inner: Inner, _: Function, self: Any, state_dict: Any, *__: Any, **___: Any) -> None:
    """The further arguments of bitsandbytes say where the state is to go."""
    hooks.load_with_hooks(self, state_dict, inner.load_state_dict)


def _add_param_group(inner: Inner, original: Function, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    attach.follow_groups(inner)


def _as_usual(_: Inner, original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class _Call:
    """A call that is made when it is unpickled or deeply copied, and stands for its result."""

    def __init__(self, function: Function, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _reduce(inner: Inner, original: Function, self: Any, protocol: int) -> Any:
    """The pickle names nothing of hostadam's. It builds the optimizer without state and loads that,
    which puts the state where it belongs, whether or not the reader has the takeover on."""
    if self is not inner.owner:
        return original(self, protocol)
    attach.keep_until_spawned(saved := inner.state_dict_for_torch())
    plain = self.__getstate__()
    calls = [
        _Call(Optimizer.__setstate__, self, {**plain, "state": defaultdict(dict)}),
        _Call(Optimizer.load_state_dict, self, saved),
        _Call(getattr, self, "state"),
    ]
    state = {**plain, "state": _Call(operator.getitem, calls, -1)}
    return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]


def _set_state(original: Function, self: Any, state: dict[str, Any]) -> None:
    """A shallow copy makes no call. It shares the state, and keeps the original alive."""
    if isinstance(call := state.get("state"), _Call):
        owner = call.arguments[0][-1].arguments[0]
        state = {**state, "state": owner.state, "_hostadam_original": owner}
    original(self, state)


def _if_taken_over(method: Function) -> Function:
    @private.disable_dynamo
    def checked(inner: Inner, original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        give_back_if_replaced(inner)
        if inner_of(self) is None:
            return original(self, *args, **kwargs)
        return method(inner, original, self, *args, **kwargs)

    def wrapper(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if (inner := inner_of(self)) is None:
            return original(self, *args, **kwargs)
        return checked(inner, original, self, *args, **kwargs)

    return wrapper


_METHODS = {
    "step": _if_taken_over(_step),
    "state_dict": _if_taken_over(_state_dict),
    "load_state_dict": _if_taken_over(_load),
    "add_param_group": _if_taken_over(_add_param_group),
    "zero_grad": _if_taken_over(_as_usual),
}


def _wrap(kind: type, name: str, wrapper: Function) -> None:
    if vars(kind).get(name) not in _wrappers:
        undo = patching.around(kind, name, wrapper)
        _wrappers[vars(kind)[name]] = undo


def wrap_the_classes_of(optimizer: Any) -> None:
    """torch gives each class a `step` of its own when it builds the first instance."""
    for kind in type(optimizer).__mro__:
        for name in _METHODS.keys() & vars(kind).keys() if issubclass(kind, Optimizer) else ():
            _wrap(kind, name, _METHODS[name])


class _Shown:
    """An attribute that only a taken-over optimizer has, and that gives way to any other."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, kind: Any) -> Any:
        others = super(Optimizer, kind if optimizer is None else optimizer)
        if hasattr(others, self._name):
            return getattr(others, self._name)
        if (inner := inner_of(optimizer)) is None:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return getattr(inner, self._name)


@table.extends(
    "torch.optim.optimizer",
    "Optimizer",
    "to lead a taken-over optimizer's step, saves and loads to hostadam",
    Feature.TAKEN_OVER,
)
def lead_to_hostadam(base: type) -> Undo:
    _wrap(base, "__reduce_ex__", _if_taken_over(_reduce))
    undos = [patching.assign(base, name, _Shown(name)) for name in SHOWN]
    _wrap(base, "__setstate__", _set_state)

    def undo() -> None:
        while _wrappers:
            _wrappers.popitem()[1]()
        for each in undos:
            each()

    return undo
