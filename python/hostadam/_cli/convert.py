"""Writes a copy of a checkpoint that torch's AdamW resumes from, without hostadam.

The checkpoint is a file of torch.save(), a folder of torch.distributed.checkpoint, or a folder that
holds such, as a trainer's does. int8 moments become fp32, and the low bits of 16-bit weights are
left out. Large tensors wait in temporary files beside the copy, and not in memory.
"""

import argparse
import os
import pickle
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hostadam._frameworks import saved_state
from hostadam._frameworks.saved_state import Record
from hostadam._options import PRECISION_KEYS
from hostadam._state import schema

_METADATA = ".metadata"
# Only a whole pickled optimizer has one of these.
_PICKLED_OPTIMIZER = b"hostadam_settings", b"hostadam._runtime"


def _pickle_in(path: Path) -> bytes:
    """Returns what a file of torch.save() holds beside its tensors, and nothing for other files."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return b""
    with zipfile.ZipFile(path) as archive:
        name = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
        return b"" if name is None else archive.read(name)


class Converter:
    """One run of the command. It only reads its source."""

    def __init__(self, scratch: Path, is_trusted: bool) -> None:
        self._scratch, self._is_trusted = scratch, is_trusted
        self.converted: list[Path] = []

    def _on_disk(self, count: int, dtype: torch.dtype, device: str = "cpu") -> Tensor:
        """Returns a flat tensor over a file of its own, whose pages the system can take back."""
        if count == 0:
            return torch.empty(0, dtype=dtype, device=device)
        with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
            # On a full disk this raises an error, where a write to the mapping would be fatal.
            os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
            return torch.from_file(file.name, shared=True, size=count, dtype=dtype)

    def _make_torchs(self, tree: Any, read: Callable[[Any], Any] = lambda v: v) -> list[Record]:
        groups, entries = saved_state.find(tree, read)
        for group in groups:
            schema.check_format(read(group.get(schema.FORMAT_KEY)))
            if group.has("bias_correction") and not read(group.get("bias_correction")):
                print("hostadam convert: torch ignores bias_correction=False", file=sys.stderr)
            group.drop(schema.FORMAT_KEY, schema.PLACEMENT_KEY, *PRECISION_KEYS)
        for entry in entries:
            entry.drop(*schema.WEIGHT_PRECISION)
            try:
                if any(map(entry.has, schema.INT8_MOMENTS)):
                    saved_state.widen(entry, self._on_disk)
            except ValueError as error:
                raise ValueError(f"{entry.prefix[:-1]} is damaged: {error}") from None
        return entries

    def _file(self, source: Path, target: Path) -> bool:
        pickled = _pickle_in(source)
        if any(mark in pickled for mark in _PICKLED_OPTIMIZER):
            raise ValueError("it has a whole pickled optimizer; load it and save its state_dict()")
        if schema.FORMAT_KEY.encode() not in pickled:
            return False
        try:
            tree = torch.load(source, "cpu", mmap=True, weights_only=not self._is_trusted)
        except pickle.UnpicklingError:
            if self._is_trusted:
                raise
            raise ValueError(
                "it has objects beside tensors and built-in values, and opening those can run "
                "code; add --trust if you know where it comes from"
            ) from None
        self._make_torchs(tree)
        torch.save(tree, target)
        return True

    def _distributed(self, source: Path, target: Path) -> bool:
        # Importing torch.distributed.checkpoint takes seconds.
        from hostadam._cli import checkpoint_folders

        folder = checkpoint_folders.Folder(source)
        if not any(name.endswith(schema.FORMAT_KEY) for name in folder.names):
            return False
        values = folder.read(self._on_disk)
        for entry in self._make_torchs(values, checkpoint_folders.unpickled):
            # torch's AdamW reads its count into a tensor.
            if entry.has("step") and not isinstance(step := entry.get("step"), Tensor):
                entry.put("step", torch.tensor(float(checkpoint_folders.unpickled(step))))
        folder.write_copy(values, target)
        return True

    def _try(self, convert: Callable[[Path, Path], bool], source: Path, target: Path) -> bool:
        try:
            is_ours = convert(source, target)
        except Exception as error:
            raise ValueError(f"cannot convert {source}: {error}") from error
        self.converted += [source] * is_ours
        return is_ours

    def copy(self, source: Path, target: Path) -> None:
        """Converts whatever holds our state, and copies the rest as it is."""
        if not source.is_dir():
            if not self._try(self._file, source, target):
                shutil.copyfile(source, target)
            return
        target.mkdir()
        children = sorted(source.iterdir())
        if (source / _METADATA).is_file() and self._try(self._distributed, source, target):
            children = [c for c in children if c.suffix != ".distcp" and c.name != _METADATA]
        for child in children:
            self.copy(child, target / child.name)


def convert(source: Path, target: Path, is_trusted: bool = False) -> list[Path]:
    """Returns the parts that had our state. The target appears only once it is complete."""
    if not source.exists():
        raise ValueError(f"{source} does not exist")
    if os.path.lexists(target):
        raise ValueError(f"{target} exists already, and is never overwritten")
    if target.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{target} must be outside {source}")
    try:
        with tempfile.TemporaryDirectory(prefix=".hostadam-", dir=target.parent) as scratch:
            converter, draft = Converter(Path(scratch), is_trusted), Path(scratch, target.name)
            converter.copy(source, draft)
            if not converter.converted:
                raise ValueError(
                    f"{source} has no state of hostadam's, in a file of torch.save() or in a "
                    "folder of torch.distributed.checkpoint"
                )
            draft.rename(target)
    except OSError as error:
        raise ValueError(f"cannot write {target}: {error}") from None
    return converter.converted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the checkpoint, which is left as it is")
    parser.add_argument("target", type=Path, help="the copy, which must not exist yet")
    parser.add_argument(
        "--trust",
        action="store_true",
        help="open files that hold other objects than tensors, which can run code",
    )


def main(args: argparse.Namespace) -> None:
    for path in convert(args.source, args.target, args.trust):
        print(f"Converted {path}")
    print(f"torch's AdamW can resume from {args.target}")
