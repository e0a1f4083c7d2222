"""Each front end's own names for the settings that save GPU memory."""

import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from torch import nn


class FrontEnd(NamedTuple):
    """One front end's remedies, each as the end of a sentence."""

    bf16_weights: str
    checkpointing: str = "call each block through torch.utils.checkpoint"
    smaller_batch: str = "put fewer tokens or samples in a micro-batch"
    smaller_logits: str = "compute the head and the loss in chunks"


_YAML_BATCH = "lower `per_device_train_batch_size` or `{}`"
_LIGHTNING = FrontEnd('pass `precision="bf16-true"` to Trainer or Fabric')
_PLAIN_SCRIPT = FrontEnd("call `model.to(torch.bfloat16)` before the model goes to the GPU")
# kohya's package is called `library`, which says too little, so this module stands for it.
_KOHYA = "library.train_util"
# A front end comes before those that it is built on.
_BY_PACKAGE = {
    "llamafactory": FrontEnd(
        "put `pure_bf16: true` in the YAML in place of `bf16: true`",
        "remove `disable_gradient_checkpointing` from the YAML",
        _YAML_BATCH.format("cutoff_len"),
        "set `enable_liger_kernel: true`",
    ),
    "axolotl": FrontEnd(
        "set `bf16: true` in the YAML, and use flash attention, without which axolotl keeps the "
        "embedding and the head in fp32",
        "set `gradient_checkpointing: true` in the YAML",
        "lower `micro_batch_size` or `sequence_len`",
        "set `chunked_cross_entropy: true`",
    ),
    "swift": FrontEnd(
        "pass `--torch_dtype bfloat16`",
        "pass `--gradient_checkpointing true`",
        "lower `--per_device_train_batch_size` or `--max_length`",
        "pass `--use_liger_kernel true`",
    ),
    _KOHYA: FrontEnd(
        "pass `--full_bf16` with `--mixed_precision bf16`",
        "pass `--gradient_checkpointing`",
        "lower `--train_batch_size` or the resolution",
    ),
    "trl": FrontEnd(
        'set `dtype: bfloat16` in the YAML, or `model_init_kwargs={"dtype": "bfloat16"}` in Python',
        "set `gradient_checkpointing: true`",
        _YAML_BATCH.format("max_length"),
        "set `use_liger_kernel: true`",
    ),
    **dict.fromkeys(["lightning", "pytorch_lightning", "lightning_fabric"], _LIGHTNING),
    "diffusers": FrontEnd(
        "pass `torch_dtype=torch.bfloat16` where the script loads the model that it trains, "
        "which `--mixed_precision` does not do",
        "pass `--gradient_checkpointing`, or call `enable_gradient_checkpointing()`",
        "lower `--train_batch_size` or `--resolution`",
    ),
    "transformers": FrontEnd(
        "pass `dtype=torch.bfloat16` to `from_pretrained`",
        "call `model.gradient_checkpointing_enable()`",
        smaller_logits="use a fused loss, such as Trainer's `use_liger_kernel=True`",
    ),
}


def in_use(frames: list[FrameType], modules: Iterable[nn.Module]) -> FrontEnd:
    """Returns the one whose code is in these frames, or whose classes these modules have.

    An import alone proves little, since libraries import each other. Without frames, this thread's
    callers count.
    """
    frames = frames or [caller.frame for caller in inspect.stack(context=0)]
    names = {str(frame.f_globals.get("__package__")) for frame in frames}
    names |= {base.__module__ for kind in set(map(type, modules)) for base in kind.__mro__}
    packages = {name.partition(".")[0] for name in names} | ({_KOHYA} & sys.modules.keys())
    return next((_BY_PACKAGE[name] for name in _BY_PACKAGE if name in packages), _PLAIN_SCRIPT)
