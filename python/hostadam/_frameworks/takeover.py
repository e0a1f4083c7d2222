"""While the takeover is on, hostadam starts to work for other libraries' Adams as they are built.

That cannot wait for the first step, since frameworks wrap an optimizer and load its state before
then, and overlap has to see the first backward.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from hostadam._advice import voice
from hostadam._advice.sizes import size
from hostadam._features import Feature
from hostadam._frameworks import adoption, notice, switch, table
from hostadam._frameworks.patching import Function
from hostadam._optim import attach
from hostadam._optim.adam import Adam, AdamW
from hostadam._options import AUTO, shortened

# These packages' optimizers wrap another one, or are judged when a DeepSpeed engine is built.
_NOT_REPORTED = ("torch.distributed.", "deepspeed.")

_is_suspended = ContextVar("is_suspended", default=False)
_is_unannounced = ContextVar("is_unannounced", default=False)


@contextlib.contextmanager
def _set_for_the_block(variable: ContextVar[bool]) -> Iterator[None]:
    token = variable.set(True)
    try:
        yield
    finally:
        variable.reset(token)


def suspended() -> contextlib.AbstractContextManager[None]:
    """The optimizers that this block builds are neither converted nor reported."""
    return _set_for_the_block(_is_suspended)


def unannounced() -> contextlib.AbstractContextManager[None]:
    """This block's optimizers are for a DeepSpeed engine, whose own line has the right sizes."""
    return _set_for_the_block(_is_unannounced)


def counterpart(optimizer: Adam) -> str:
    """Names the class of ours whose update it is."""
    if isinstance(optimizer, attach.Inner):
        return "AdamW" if optimizer.defaults["decoupled_weight_decay"] else "Adam"
    return type(optimizer).__name__


def announce(optimizer: Adam, replaced: str, given: Mapping[str, Any]) -> None:
    voice.speak_up_about(optimizer)
    if _is_unannounced.get():
        return
    arguments = ", ".join(f"{name}={value}" for name, value in given.items())
    elements, *sizes, _ = attach.expected_size(optimizer)
    least, most = map(size, sizes)
    memory = f"{least} of host memory"
    if most != least:
        memory += f" ({most} with gradient accumulation)"
    if attach.config_of(optimizer).offload_gradients == AUTO and attach.gradients_without_room():
        memory += ", and more for the gradients that do not fit on the GPU"
    # A framework may yet shard the parameters, and a budget keeps some state on the GPU.
    if voice.rank_and_world_size()[1] > 1 or "gpu_state_bytes" in given:
        memory = f"at most {memory} on each rank"
    voice.say(
        f"took over {replaced} as hostadam.{counterpart(optimizer)}({arguments}); its "
        f"{shortened(elements)} parameters will take {memory}"
    )
    notice.withdraw()


def _take_over(optimizer: Any) -> None:
    """Whatever goes wrong here, the program goes on with the optimizer that it has built."""
    options = switch.options_for_every_adam()
    if options is None or _is_suspended.get() or attach.within(optimizer):
        return
    name = adoption.class_name(optimizer)
    try:
        if not (reason := adoption.obstacle(optimizer)):
            inner = adoption.adopt(optimizer, **options)
            if inner.follows_8_bits:
                options = {"state_dtype": inner.param_groups[0]["state_dtype"], **options}
            announce(inner, name, options)
    except Exception as error:
        reason = f"taking it over raised {error!r}"
        if (half_done := attach.within(optimizer)) is not None:
            half_done.move_out()
    if reason:
        voice.say(f"left {name} alone, because {reason}")


def _after_building(construct: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    construct(self, *args, **kwargs)
    _take_over(self)


for _family in adoption.FAMILIES:
    _target = f"{_family.name}.__init__"
    _row = _family.module, _target, "to take the optimizer over", Feature.TAKEOVER
    table.wraps(*_row)(_after_building)


@table.wraps(
    "torch.optim.optimizer", "Optimizer.__init__", "to report other optimizers", Feature.TAKEOVER
)
def _report_the_others(construct: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    construct(self, *args, **kwargs)
    name, options = adoption.class_name(self), switch.options_for_every_adam()
    if options is None or _is_suspended.get() or name.startswith(_NOT_REPORTED):
        return
    if isinstance(self, Adam):
        notice.withdraw()
        if options and type(self) in (Adam, AdamW):
            voice.say(
                f"the program builds hostadam.{type(self).__name__} itself, so its own arguments "
                f"count, and not the {' and '.join(options)} given to the takeover"
            )
    elif adoption.family_of(type(self)) is None:
        voice.say(f"left {name} alone, because {adoption.obstacle(self)}")


@table.wraps(
    "torch.optim.optimizer", "Optimizer.__setstate__", "to take a copy over", Feature.TAKEOVER
)
def _after_unpickling(restore: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """A taken-over optimizer is unpickled without state, which it then loads."""
    is_new = not vars(self)
    restore(self, *args, **kwargs)
    is_known = adoption.family_of(type(self)) in adoption.FAMILIES and not isinstance(self, Adam)
    if is_new and is_known and not getattr(self, "state", True):
        _take_over(self)
