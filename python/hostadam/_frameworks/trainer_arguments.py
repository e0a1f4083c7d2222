"""`optim="hostadam"` and `optim_args`, in the transformers Trainer and its subclasses."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from hostadam import _config
from hostadam._advice import voice
from hostadam._features import Feature
from hostadam._frameworks import switch, table, takeover
from hostadam._frameworks.patching import Function, replaced
from hostadam._optim.adam import Adam, AdamW
from hostadam._state import schema

NAME = "hostadam"
_TRAINER = "transformers.trainer"
# These values of `optim` select an AdamW of torch, bitsandbytes, torchao or apex.
_ADAMWS = {
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_4bit", "adamw_torch_8bit"),
    *("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    "adamw_apex_fused",
}

# These TrainingArguments have had their options applied. The class cannot be hashed.
_applied: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@table.extends(
    "transformers.training_args", "OptimizerNames", "to accept optim=hostadam", Feature.NAMES
)
def add_our_name(names: Any) -> None:
    """An enumeration has no public way to gain a member, and the command line lists its members."""
    member = str.__new__(names, NAME)
    # It is pickled as a string, so that training_args.bin loads where hostadam is not imported.
    vars(member).update(_name_=NAME.upper(), _value_=NAME, __reduce_ex__=lambda _: (str, (NAME,)))
    names._member_names_.append(NAME.upper())
    names._member_map_[NAME.upper()] = names._value2member_map_[NAME] = member


def _given(args: Any) -> dict[str, Any]:
    """Reads "state_dtype=int8, overlap=true", or the mapping that a YAML file may have instead."""
    if isinstance(args.optim_args, Mapping):
        pairs = list(args.optim_args.items())
    else:
        settings = filter(str.strip, str(args.optim_args or "").split(","))
        pairs = [(name, value.strip()) for name, _, value in (s.partition("=") for s in settings)]
    return {
        name.strip().lower().replace("-", "_"): None if str(value).lower() == "none" else value
        for name, value in pairs
    }


def _optim(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def _has_our_options(args: Any) -> bool:
    return not _config.OPTIONS.keys().isdisjoint(_given(args))


def _selects_ours(args: Any) -> bool:
    """An AdamW with none of our options is built as usual, and taken over like a script's."""
    is_taken_over = switch.options_for_every_adam() is not None and _optim(args) in _ADAMWS
    return _optim(args) == NAME or (is_taken_over and _has_our_options(args))


def _own_options(args: Any) -> dict[str, Any]:
    """Returns the options in `optim_args`, or raises ValueError."""
    try:
        found = _config.parse(_given(args))
    except ValueError as error:
        raise ValueError(f"optim_args {args.optim_args!r}: {error}") from None
    _applied[id(args)] = args
    return found


def _all_options(args: Any) -> dict[str, Any]:
    return {**(switch.options_for_every_adam() or {}), **_own_options(args)}


def _implied_format(args: Any) -> dict[str, str]:
    """DeepSpeed refuses int8 state, and FSDP1 any but float32."""
    if not _optim(args).endswith(("8bit", "4bit")) or args.fsdp:
        return {}
    return {"state_dtype": "bfloat16" if args.deepspeed else "int8"}


def _hyperparameters(args: Any) -> dict[str, Any]:
    betas = (args.adam_beta1, args.adam_beta2)
    return {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}


@table.wraps(
    _TRAINER, "Trainer.get_optimizer_cls_and_kwargs", "to build optim=hostadam", Feature.NAMES
)
def choose_the_class(choose: Function, args: Any, *more: Any, **kwargs: Any) -> Any:
    if not _selects_ours(args):
        if (
            switch.options_for_every_adam() is not None
            and _optim(args) in _ADAMWS
            and args.optim_args
        ):
            voice.say(f"optim_args {args.optim_args!r} has none of hostadam's options")
        return choose(args, *more, **kwargs)
    given = {**_implied_format(args), **_all_options(args)}

    class Announced(AdamW):
        """The class that Trainer.create_optimizer wants, which builds a plain hostadam.AdamW."""

        def __new__(cls, *arguments: Any, **settings: Any) -> Any:
            with takeover.suspended():
                optimizer = AdamW(*arguments, **settings)
            takeover.announce(optimizer, f"Trainer's optim={_optim(args)}", given)
            return optimizer

    return Announced, {**_hyperparameters(args), **given}


def _keep_the_embeddings_exact(trainer: Any) -> None:
    """Trainer does so for the 8-bit optimizer that ours has been built in place of."""
    is_in_its_place = type(trainer.optimizer) is AdamW and _selects_ours(trainer.args)
    if is_in_its_place and _implied_format(trainer.args).keys() - _all_options(trainer.args).keys():
        embeddings = (m for m in trainer.model.modules() if isinstance(m, nn.Embedding))
        schema.exempt_from_int8(trainer.optimizer, {id(module.weight) for module in embeddings})


@table.wraps(
    _TRAINER, "Trainer.create_optimizer", "to pass on the training arguments", Feature.NAMES
)
def honour_the_arguments(create: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """With `optimizer_cls_and_kwargs`, Trainer drops `optim_args` and its own hyperparameters."""
    kind, given = getattr(self, "optimizer_cls_and_kwargs", None) or (None, {})
    if not (isinstance(kind, type) and issubclass(kind, Adam)):
        result = create(self, *args, **kwargs)
        _keep_the_embeddings_exact(self)
        return result
    settings = {**_hyperparameters(self.args), **_own_options(self.args), **given}
    with replaced(self, "optimizer_cls_and_kwargs", (kind, settings)):
        return create(self, *args, **kwargs)


@table.wraps(
    "transformers.integrations.deepspeed",
    "deepspeed_optim_sched",
    "to apply optim=hostadam to DeepSpeed's config",
    Feature.NAMES,
)
def choose_under_deepspeed(
    build: Function, trainer: Any, deepspeed_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Trainer ignores `optim` if DeepSpeed's config has an optimizer of its own."""
    block = deepspeed_config.config.get("optimizer")
    if block is not None and _selects_ours(trainer.args):
        name = str(block.get("type")).lower().removeprefix("host")
        if name not in ("adam", "adamw"):
            raise ValueError(
                f"optim={_optim(trainer.args)} asks for hostadam, but the DeepSpeed config has "
                f"the optimizer {block.get('type')!r}; remove one of the two"
            )
        params = {**block.get("params", {}), **_own_options(trainer.args)}
        block.update(type=f"host{name}", params=params)
    device = deepspeed_config.get_value("zero_optimization.offload_optimizer.device", "none")
    # With offload the engine decides, since some kinds of it need DeepSpeed's own optimizer.
    deciding = contextlib.nullcontext() if device == "none" else takeover.suspended()
    with deciding, takeover.unannounced():
        return build(trainer, deepspeed_config, *args, **kwargs)


@table.wraps(
    "transformers.trainer_callback",
    "CallbackHandler.on_train_begin",
    "to report optim_args that had no effect",
    Feature.NAMES,
)
def report_ignored_arguments(
    begin: Function, self: Any, args: Any, *more: Any, **kwargs: Any
) -> Any:
    if id(args) not in _applied and (_optim(args) == NAME or _has_our_options(args)):
        cause = "the trainer was given its optimizer in another way"
        if not _selects_ours(args):
            cause = "hostadam's options need optim=hostadam, or an AdamW under `hostadam run`"
        voice.say(
            f"optim={_optim(args)} with optim_args {args.optim_args!r} did not choose or "
            f"configure hostadam, because {cause}"
        )
    return begin(self, args, *more, **kwargs)
