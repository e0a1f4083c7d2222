"""Lightning's resume, under both names of the package, and the class names of its command line."""

from typing import Any

from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.patching import Function
from hostadam._optim import attach


def stay_on_the_host(move: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if attach.ours(optimizer) is None:
        move(optimizer, *args, **kwargs)


def release_as_it_is_copied(load: Function, *args: Any, **kwargs: Any) -> Any:
    """Only hostadam's `load_state_dict` takes notice of this."""
    with attach.private_dicts():
        return load(*args, **kwargs)


@table.wraps(
    "jsonargparse._typehints",
    "get_all_subclass_paths",
    "to keep the meaning of a short class name such as AdamW",
    Feature.NAMES,
)
def leave_short_names_to_others(find: Function, *args: Any, **kwargs: Any) -> list[str]:
    """jsonargparse refuses a short name that two of these paths end with. It imports full ones."""
    paths = find(*args, **kwargs)
    theirs = {path.rpartition(".")[2] for path in paths if not path.startswith("hostadam.")}
    return [path for path in paths if path.removeprefix("hostadam.") not in theirs]


for _fabric, _trainer in (
    ("lightning.fabric", "lightning.pytorch"),
    ("lightning_fabric", "pytorch_lightning"),
):
    # The second module imports the function by its name.
    for _module in (f"{_fabric}.utilities.optimizer", f"{_trainer}.strategies.strategy"):
        _reason = "to keep the state off the GPU after a resume"
        table.wraps(_module, "_optimizer_to_device", _reason)(stay_on_the_host)
    for _module, _target in (
        (f"{_fabric}.fabric", "Fabric.load"),
        (f"{_trainer}.strategies.strategy", "Strategy.load_optimizer_state_dict"),
        (f"{_trainer}.strategies.fsdp", "FSDPStrategy.load_checkpoint"),
    ):
        _reason = "to release the checkpoint's state as it is copied"
        table.wraps(_module, _target, _reason)(release_as_it_is_copied)
