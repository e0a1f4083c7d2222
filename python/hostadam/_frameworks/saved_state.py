"""Finds our optimizers' groups and entries in a larger checkpoint, however it is nested.

Everything goes by the names that torch.distributed.checkpoint gives, which join the keys with
dots. A nested state dict and a flattened one have the same names.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam._state import schema
from hostadam._torch import layouts, shards


class Record(NamedTuple):
    """One group or one parameter's state, whose keys in `holder` all begin with `stem`."""

    holder: MutableMapping[Any, Any]
    stem: str
    # This and a key make the key's name in the whole checkpoint.
    prefix: str

    def has(self, key: str) -> bool:
        return self.stem + key in self.holder

    def get(self, key: str) -> Any:
        return self.holder.get(self.stem + key)

    def put(self, key: str, value: Any) -> None:
        self.holder[self.stem + key] = value

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.holder.pop(self.stem + key, None)


def _dictionaries(tree: Any, prefix: str) -> Iterator[tuple[str, MutableMapping[Any, Any]]]:
    if isinstance(tree, MutableMapping):
        yield prefix, tree
    if isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _dictionaries(value, f"{prefix}{key}.")


def find(tree: Any, read: Callable[[Any], Any] = lambda v: v) -> tuple[list[Record], list[Record]]:
    """Returns the groups that have our mark, and the entries of their parameters.

    `read` turns a value of `tree` that is no tensor into the object that it stands for.
    """
    groups, entries = [], {}
    for prefix, holder in _dictionaries(tree, ""):
        for key in (key for key in holder if isinstance(key, str)):
            last = key.rpartition(".")[2]
            stem = key.removesuffix(last)
            # A dictionary that was built from a checkpoint's metadata has only a placeholder.
            if last == schema.FORMAT_KEY and isinstance(read(holder[key]), int):
                groups.append(Record(holder, stem, prefix + stem))
            elif last in schema.KEYS:
                entries[prefix + stem] = Record(holder, stem, prefix + stem)
    names = []
    for group in groups:
        root, _, own_name = group.prefix[:-1].rpartition("param_groups.")
        # flatten_optimizer_state_dict gives each parameter a group under the parameter's name.
        params = read(group.get("params")) if group.has("params") else [own_name]
        names += [f"{root}state.{param}." for param in params]
    return groups, [entries[name] for name in dict.fromkeys(names) if name in entries]


def widen(entry: Record, allocate: Callable[..., Tensor] = torch.empty) -> None:
    """Replaces int8 moments on the host with fp32 ones. One that the program assigned stays.

    `allocate` takes a number of elements, a `dtype` and a `device`, as torch.empty does.
    """
    if missing := [key for key in schema.FLOAT_MOMENTS if not entry.has(key)]:
        source = {key: shards.local_array(entry.get(key)) for key in schema.INT8_MOMENTS}
        if lacking := [key for key, value in source.items() if not isinstance(value, Tensor)]:
            raise ValueError(f"its state lacks {', '.join(lacking)}")
        first = schema.INT8_MOMENTS[0]
        shape, strides = source[first].shape, layouts.dense_strides(source[first])
        floats = {
            key: allocate(shape.numel(), dtype=dtype, device="cpu").as_strided(shape, strides)
            for key, dtype in schema.dtypes("float32").items()
        }
        schema.convert_moments(source, floats)
        for key in missing:
            entry.put(key, shards.sharded_like(entry.get(first), floats[key]))
    entry.drop(*schema.INT8_MOMENTS)
