"""The optimizer of ours that does the update of another library's Adam, and keeps its state.

That Adam is the owner. It keeps its class, its attributes and its groups, none of which is read
here unless its own update would read it.
"""

import contextlib
import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hostadam import _options
from hostadam._config import NO_OVERLAP, Config
from hostadam._optim import registry
from hostadam._optim.adam import Adam
from hostadam._options import Group, Precision
from hostadam._state import schema
from hostadam._state.schema import State
from hostadam._step.runner import Runner
from hostadam._torch import private

_KEY = "_hostadam"
_MARKS = schema.FORMAT_KEY, schema.PLACEMENT_KEY
# The owner accepts any values for these until they are used, so a load is not shown them.
_HYPERPARAMETERS = {"lr": 0.0, "betas": (0.0, 0.0), "eps": 0.0, "weight_decay": 0.0}


class Dialect(NamedTuple):
    """The way in which one library's Adam reads its groups, and the state that it expects."""

    # Given the owner and a group, this returns the flags of our update.
    flags: Callable[[Any, Group], Group]
    # Given a parameter, its group and its state with torch's keys, this returns the owner's state.
    own_state: Callable[[Tensor, Group, State], State]
    # Given the owner, this says why our update would now differ from its own, if it would.
    obstacle: Callable[[Any], str | None]
    keeps_decay_mode: bool
    # Given the owner, this returns None if it would have no quantized moments, and otherwise the
    # ids of the parameters that it would make an exception for.
    unquantized: Callable[[Any], set[int] | None]


class _OwnersState(defaultdict[Any, Any]):
    """The owner's `state`. A step that has replaced ours shows itself by looking an entry up."""

    inner: Callable[[], "Inner | None"] = staticmethod(lambda: None)

    def report_to(self, inner: "Inner") -> None:
        self.inner = weakref.ref(inner)

    def __getitem__(self, key: Any) -> Any:
        if (inner := self.inner()) is not None:
            inner.look_for_changes()
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


class Inner(Adam):
    """An Adam whose `state` is its owner's, and whose `param_groups` are copies of the owner's."""

    def __init__(
        self,
        owner: Any,
        dialect: Dialect,
        options: Mapping[str, Any],
        on_lookup: Callable[["Inner"], object],
    ) -> None:
        config = Config().with_options(options)
        self._owner, self._dialect, self._on_lookup = weakref.ref(owner), dialect, on_lookup
        self._keeps_decay_mode = dialect.keeps_decay_mode
        self._precision = config.changes(*_options.PRECISION_KEYS)
        self.has_an_8_bit_owner = dialect.unquantized(owner) is not None
        self.follows_8_bits = self.has_an_8_bit_owner and "state_dtype" not in options
        self._runner = Runner(config)
        defaults = {**self._view(owner.defaults), **_HYPERPARAMETERS}
        Optimizer.__setstate__(self, {"defaults": defaults})

    @property
    def owner(self) -> Any:
        return self._owner()

    def __getattr__(self, name: str) -> Any:
        if name == "state":
            return getattr(self.owner, name, {})
        if name == "param_groups":
            groups = getattr(self.owner, name, ())
            if self.follows_8_bits and groups:
                self._follow_8_bits(groups)
            return list(map(self._view, groups))
        # GradScaler sets these two on an optimizer that unscales by itself.
        is_scalers = name in ("found_inf", "grad_scale") and name in vars(self.owner)
        if is_scalers and private.unscales_by_itself(self.owner):
            return getattr(self.owner, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _view(self, group: Group) -> Group:
        usual = {"amsgrad": False, "maximize": False, "bias_correction": True}
        flags = {**usual, **self._dialect.flags(self.owner, group)}
        return {**self._precision, **group, **flags, "seed": self._runner.config.seed}

    def _follow_8_bits(self, groups: list[Group]) -> None:
        """An 8-bit owner gets the smallest format that its framework allows."""
        firsts = [param for group in groups for param in group["params"][:1]]
        self._precision["state_dtype"] = next(
            name
            for name in reversed(_options.STATE_DTYPES)
            if self._runner.profile.allows(name)
            and not any(schema.refusal(param, Precision(name)) for param in firsts)
        )
        schema.exempt_from_int8(self, self._dialect.unquantized(self.owner) or set())

    def obstacle(self) -> str | None:
        return self._dialect.obstacle(self.owner)

    def look_for_changes(self) -> None:
        self._on_lookup(self)

    def move_in(self) -> None:
        """From here on `inner_of` finds it. An error changes nothing."""
        owner = self.owner
        try:
            registry.add(self)
        except BaseException:
            self._stop()
            raise
        state = _OwnersState(dict, owner.state)
        state.report_to(self)
        vars(owner).update({"state": state, _KEY: self})

    def _stop(self) -> None:
        registry.live.discard(self)
        self._configure(**NO_OVERLAP)

    def move_out(self) -> None:
        """Leaves the owner with its gradients and its state as its own update needs them."""
        owner = self.owner
        with self._runner.exclusive(self.state), torch.inference_mode(False), torch.no_grad():
            self.synchronize()
            converted = {
                param: self._dialect.own_state(param, group, _without_our_keys(entry))
                for group in owner.param_groups
                for param in group["params"]
                if "exp_avg" in (entry := owner.state.get(param, {}))
            }
            self._stop()
            owner.state.update(converted)
            del vars(owner)[_KEY]

    def update(self, grad_scale: float = 1.0) -> None:
        """This is `step` without torch's hooks, which belong to the owner."""
        self._step(None, grad_scale)
        # torch's fused update leaves the gradients unscaled.
        scale = getattr(self, "grad_scale", None)
        if scale is not None and not self.found_inf and not self._step_supports_amp_scaling:
            self.synchronize()
            for param in (p for group in self.param_groups for p in group["params"]):
                if param.grad is not None:
                    param.grad.detach().div_(scale.to(param.grad.device))

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        saved["param_groups"] = [
            {**own, **{key: packed[key] for key in ("params", *_MARKS) if key in packed}}
            for own, packed in zip(self.owner.param_groups, saved["param_groups"], strict=True)
        ]
        return saved

    def state_dict_for_torch(self) -> dict[str, Any]:
        """Returns one that has float moments, whatever the format of the state."""
        saved = self.state_dict()
        for group, packed in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, number in zip(group["params"], packed["params"], strict=True):
                if schema.INT8_MOMENTS[0] in (entry := saved["state"].get(number, {})):
                    entry.update({key: self.state[param][key] for key in schema.FLOAT_MOMENTS})
                    for key in schema.INT8_MOMENTS:
                        del entry[key]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_groups: Any = ()
        with contextlib.suppress(KeyError, TypeError):  # The load itself names these faults.
            saved_groups = copy.deepcopy(state_dict["param_groups"])
            neutral = [{**group, **_HYPERPARAMETERS} for group in saved_groups]
            state_dict = {**state_dict, "param_groups": neutral}
        vars(self)["param_groups"] = merged_groups = self.param_groups
        try:
            super().load_state_dict(state_dict)
        finally:
            del vars(self)["param_groups"]
        for own, saved, merged in zip(
            self.owner.param_groups, saved_groups, merged_groups, strict=True
        ):
            self._write_back(own, saved, merged)

    def _write_back(self, own: Group, saved: Group, merged: Group) -> None:
        """As in torch, the group becomes the saved one. The load has had its say in the flags."""
        loaded = {**self.owner.defaults, **saved}
        decided = "params param_names amsgrad maximize decoupled_weight_decay capturable"
        for key in (*decided.split(), "differentiable"):
            if key in own and key in merged:
                loaded[key] = merged[key]
        for key in (*_MARKS, *_options.PRECISION_KEYS):
            loaded.pop(key, None)
        loaded.update({key: own[key] for key in _options.PRECISION_KEYS if key in own})
        own.clear()
        own.update(loaded)


def _without_our_keys(entry: State) -> State:
    kept = {key: value for key, value in entry.items() if key not in schema.KEYS}
    return {**kept, **{key: entry[key] for key in schema.TORCH_KEYS if key in entry}}


def within(optimizer: Any) -> Inner | None:
    """Returns the optimizer of ours that works inside exactly this one."""
    found: Inner | None = getattr(optimizer, "__dict__", {}).get(_KEY)
    return found


def inner_of(optimizer: Any) -> Inner | None:
    """Also looks through a wrapper that shows the owner's state and groups, as Lightning's does."""
    if (found := within(optimizer)) is not None or not isinstance(optimizer, Optimizer):
        return found
    if type(state := getattr(optimizer, "state", None)) is not _OwnersState:
        return None
    found = within(getattr(state.inner(), "owner", None))
    return found if found and found.owner.param_groups is optimizer.param_groups else None
