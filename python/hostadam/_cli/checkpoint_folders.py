"""Reads and writes a whole folder of torch.distributed.checkpoint, in one process."""

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from hostadam._state import schema
from hostadam._torch import layouts


def unpickled(value: io.BytesIO) -> Any:
    return torch.load(io.BytesIO(value.getvalue()), weights_only=True)


class _Reader(DefaultLoadPlanner):
    """A planner that leaves each object pickled, so that its class need not be installed."""

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = io.BytesIO(value.read())


class _Writer(DefaultSavePlanner):
    """A planner that writes those pickles back, and records how the names were nested."""

    def __init__(self, paths: dict[str, Any] | None) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._paths = paths

    def transform_object(self, write_item: Any, object: Any) -> Any:
        return object

    def create_global_plan(self, all_plans: Any) -> Any:
        plans, metadata = super().create_global_plan(all_plans)
        return plans, dataclasses.replace(metadata, planner_data=self._paths)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            # It is no Exception, and holds that of each rank.
            raise next(iter(error.failures.values()))[0] from None


class Folder:
    """A checkpoint, whose values go by their flat names."""

    def __init__(self, path: Path) -> None:
        self._path, self._metadata = path, FileSystemReader(path).read_metadata()
        self.names = list(self._metadata.state_dict_metadata)

    def _saved_strides(self, name: str, stored: Any) -> tuple[int, ...]:
        """The blocks of int8 moments follow the order in memory, which only the data records."""
        is_codes = name.rpartition(".")[2] in schema.INT8_MOMENTS
        if not (is_codes and len(stored.size) > 1 and len(stored.chunks) == 1):
            return torch.empty(stored.size, device="meta").stride()
        place = self._metadata.storage_data[MetadataIndex(name, stored.chunks[0].offsets)]
        with (self._path / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            chunk = torch.load(io.BytesIO(file.read(place.length)), "meta", weights_only=True)
        return layouts.dense_strides(chunk)

    def read(self, allocate: Callable[[int, torch.dtype], Tensor]) -> dict[str, Any]:
        """Returns whole tensors in memory from `allocate`, and a pickle of each other value."""
        values: dict[str, Any] = dict.fromkeys(self.names)
        for name, stored in self._metadata.state_dict_metadata.items():
            if isinstance(stored, TensorStorageMetadata):
                flat = allocate(stored.size.numel(), stored.properties.dtype)
                values[name] = flat.as_strided(stored.size, self._saved_strides(name, stored))
        planner = _Reader(flatten_state_dict=False, flatten_sharded_tensors=False)
        with _alone():
            load(values, checkpoint_id=self._path, planner=planner, no_dist=True)
        return values

    def _paths_of(self, names: list[str]) -> dict[str, Any] | None:
        """A new array is nested like the count of its entry."""
        if (paths := self._metadata.planner_data) is None:
            return None
        found = {name: paths[name] for name in names if name in paths}
        for name in (name for name in names if name not in paths):
            entry, _, key = name.rpartition(".")
            *outer, last = paths[f"{entry}.step"]
            found[name] = (*outer, last.removesuffix("step") + key)
        return found

    def write_copy(self, values: dict[str, Any], target: Path) -> None:
        # Copying ahead is for tensors on a GPU, and would start CUDA.
        writer = FileSystemWriter(target, per_thread_copy_ahead=0)
        planner = _Writer(self._paths_of(list(values)))
        with _alone():
            save(values, storage_writer=writer, planner=planner, no_dist=True)
