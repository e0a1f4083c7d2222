"""Has torch.distributed.checkpoint read the keys that a checkpoint has.

It fills the state dict of the optimizer that loads, key by key, and so would demand that
optimizer's format. Here the dictionary first gets the arrays that the checkpoint's metadata lists,
and `load_state_dict` then converts them as it does those of any other checkpoint.
"""

import inspect
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hostadam import _options
from hostadam._frameworks import patching, saved_state, table
from hostadam._frameworks.patching import Function
from hostadam._frameworks.saved_state import Record
from hostadam._host import memory
from hostadam._optim.attach import ours
from hostadam._state import schema
from hostadam._torch import layouts, shards

_LOADER = "torch.distributed.checkpoint.state_dict_loader"
_MARKS = schema.FORMAT_KEY, schema.PLACEMENT_KEY
_OWN_GROUP_KEYS = (*_MARKS, *_options.GROUP_OPTIONS)
_FORMAT_ARRAYS = (*schema.KEYS_BY_USE["moments"], *schema.WEIGHT_PRECISION)


def _is_a_tensor(stored: Any) -> bool:
    return hasattr(stored, "properties")


def _whole(stored: Any) -> Tensor | None:
    """Returns room for all of a saved value. torch replaces anything but a tensor."""
    if not _is_a_tensor(stored):
        return None
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _matches(value: Any, stored: Any) -> bool:
    if not (isinstance(value, Tensor) and _is_a_tensor(stored)):
        return not (isinstance(value, Tensor) or _is_a_tensor(stored))
    return bool((value.size(), value.dtype) == (stored.size, stored.properties.dtype))


def _part(key: str, stored: Any, moment: Tensor) -> Tensor | None:
    """Returns room for this rank's part of a saved array, if it can be cut as `moment` is."""
    like, dtype = schema.like(key, moment), stored.properties.dtype
    if shards.is_dtensor(moment) != shards.is_dtensor(like):
        return None
    if stored.size == like.shape:
        return torch.empty_like(like, dtype=dtype, device="cpu")
    if (stored.size, dtype) == ((*like.shape, 2), torch.uint8):
        pairs = torch.empty_like(shards.local(like), dtype=torch.int16, device="cpu")
        return shards.sharded_like(like, pairs) if shards.is_dtensor(like) else _whole(stored)
    return None


class _Template:
    """A state dict that is about to be filled, and the work that is left once it has been."""

    def __init__(self, groups: list[Record], entries: list[Record]) -> None:
        self._groups, self._entries = groups, entries
        self._new_bytes = 0
        # Each pair has an entry whose int8 moments are read whole, and the DTensor to cut them by.
        self._uncut: list[tuple[Record, Any]] = []

    def follow(self, metadata: Any) -> None:
        saved = metadata.state_dict_metadata
        for group in self._groups:
            group.drop(*(key for key in _OWN_GROUP_KEYS if group.prefix + key not in saved))
            if group.prefix + schema.PLACEMENT_KEY in saved:
                group.put(schema.PLACEMENT_KEY, None)
        for entry in self._entries:
            # Whether a parameter may lack its state is for the planner to say.
            if (step := saved.get(entry.prefix + "step")) is not None:
                self._follow_arrays(entry, metadata)
                if not _matches(entry.get("step"), step):
                    entry.put("step", _whole(step))
        memory.check(self._new_bytes, [])

    def _put(self, entry: Record, key: str, room: Tensor | None) -> None:
        entry.put(key, room)
        self._new_bytes += 0 if room is None else shards.local(room).nbytes

    def _follow_arrays(self, entry: Record, metadata: Any) -> None:
        found = {
            key: metadata.state_dict_metadata.get(entry.prefix + key) for key in _FORMAT_ARRAYS
        }
        saved = {key: stored for key, stored in found.items() if _is_a_tensor(stored)}
        first = next(filter(entry.has, schema.KEYS_BY_USE["moments"]), None)
        if first is None or not isinstance(moment := entry.get(first), Tensor):
            return
        if saved.keys().isdisjoint(schema.KEYS_BY_USE["moments"]):
            self._take_every_key(entry, metadata, moment)
            return
        if saved.keys() >= set(schema.FLOAT_MOMENTS):
            saved = {key: stored for key, stored in saved.items() if key not in schema.INT8_MOMENTS}
        entry.drop(*(key for key in _FORMAT_ARRAYS if key not in saved))
        for key in schema.KEYS_BY_USE["moments"]:
            if key in saved and key != schema.SCALES and saved[key].size != moment.size():
                shapes = f"{list(saved[key].size)}, not {list(moment.size())}"
                raise ValueError(f"the saved {entry.prefix}{key} has shape {shapes}")

        # torch casts floats as it reads them, into the live state.
        unmet = [
            key
            for key, stored in saved.items()
            if not _matches(entry.get(key), stored)
            and not (key in schema.FLOAT_MOMENTS and entry.has(key))
        ]
        entry.drop(*unmet)
        is_fsdp1s = not shards.is_dtensor(moment) and layouts.is_opaque(moment)
        if is_fsdp1s and schema.SCALES in unmet:
            raise ValueError("FSDP1 cannot read int8 state; use `hostadam convert` first")
        # Low bits that do not suit the weight start afresh, as they do in any load.
        for key in () if is_fsdp1s else unmet:
            if (room := _part(key, saved[key], moment)) is not None:
                self._put(entry, key, room)
        if schema.SCALES in saved and not entry.has(schema.SCALES):
            self._take_scales(entry, saved, moment)

    def _take_scales(self, entry: Record, saved: Mapping[str, Any], moment: Tensor) -> None:
        """Scales that were saved for other shards have another shape, and cannot be cut."""
        is_sharded = shards.is_dtensor(moment)
        for key in filter(saved.__contains__, schema.INT8_MOMENTS):
            if is_sharded or key == schema.SCALES:
                self._put(entry, key, _whole(saved[key]))
        if is_sharded:
            self._uncut.append((entry, moment))

    def _take_every_key(self, entry: Record, metadata: Any, moment: Tensor) -> None:
        """This reads another library's state, which `load_state_dict` decodes or refuses."""
        entry.drop(*schema.KEYS)
        for name, stored in metadata.state_dict_metadata.items():
            if name.startswith(entry.prefix):
                *path, key = name.removeprefix(entry.prefix).split(".")
                inner = entry
                for outer in path:
                    inner.put(outer, holder := inner.get(outer) or {})
                    inner = Record(holder, "", "")
                room = _whole(stored)
                # bitsandbytes' blocks follow the order in memory, which is the parameter's.
                if room is not None and room.shape == moment.size():
                    room = room.as_strided(room.shape, layouts.dense_strides(moment))
                self._put(inner, key, room)

    def finish(self) -> None:
        for entry, moment in self._uncut:
            from torch.distributed.tensor import distribute_tensor

            saved_state.widen(entry)
            for key in schema.FLOAT_MOMENTS:
                if not shards.is_dtensor(whole := entry.get(key)):
                    where = moment.device_mesh, moment.placements
                    entry.put(key, distribute_tensor(whole, *where, src_data_rank=None).cpu())


@table.wraps(_LOADER, "_load_state_dict", "to read the keys that the checkpoint has")
def with_the_saved_keys(load: Function, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(load).bind(*args, **kwargs).arguments
    groups, entries = saved_state.find(given.get("state_dict"))
    if not groups:
        return load(*args, **kwargs)
    template = _Template(groups, entries)

    def set_up(original: Function, state_dict: Any, metadata: Any, *more: Any, **named: Any) -> Any:
        template.follow(metadata)
        return original(state_dict, metadata, *more, **named)

    planner = given.get("planner") or sys.modules[_LOADER].DefaultLoadPlanner()
    with patching.wrapped(planner, "set_up_planner", set_up):
        result = load(**{**given, "planner": planner})
    template.finish()
    return result


@table.wraps(
    "torch.distributed.checkpoint.state_dict",
    "_unflatten_optim_state_dict",
    "to take the keys that a flattened state dict has",
)
def unflatten_the_saved_keys(
    unflatten: Function, optim: Any, state_dict: Any, info: Any, *args: Any, **kwargs: Any
) -> Any:
    """torch asks the optimizer which keys to look for, so a stand-in gives it the saved ones."""
    if ours(optim) is None:
        return unflatten(optim, state_dict, info, *args, **kwargs)

    def is_saved(section: str, param: Tensor, key: str) -> bool:
        names = info.fqn_param_mapping[param]
        return any(f"{section}.{name}.{key}" in state_dict for name in names)

    groups, state = [], {}
    for group in optim.param_groups:
        params = group["params"]
        own = (k for k in _OWN_GROUP_KEYS if all(is_saved("param_groups", p, k) for p in params))
        others = {key: value for key, value in group.items() if key not in _OWN_GROUP_KEYS}
        groups.append({**others, **dict.fromkeys(own)})
        for param in params:
            live = optim.state.get(param, {})
            arrays = (key for key in _FORMAT_ARRAYS if is_saved("state", param, key))
            state[param] = [*(k for k in live if k not in _FORMAT_ARRAYS), *arrays] if live else []
    stand_in = SimpleNamespace(param_groups=groups, state=state)
    return unflatten(stand_in, state_dict, info, *args, **kwargs)
