"""What a plan needs to know of a model. No weights are read."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from hostadam._torch import layouts

_USUAL_VOCABULARY = 128_000
_MATRICES_IN_A_LAYER = 7


class Model:
    """`tensors` has the number of elements in each, in the order of the forward.

    The largest is usually the embedding. If it `is_tied`, backward holds two gradients for it.
    """

    def __init__(self, tensors: list[int], dtype: str, is_tied: bool = False) -> None:
        self.tensors, self.dtype, self.is_tied = tensors, dtype, is_tied
        self.torch_dtype: torch.dtype = getattr(torch, dtype)
        self.params, self.largest = sum(tensors), max(tensors)
        self.next_largest = max((size for size in tensors if size < self.largest), default=0)


def of_size(params: int, dtype: str) -> Model:
    """Assumes a language model with 12 * width**2 parameters in each of width / 128 layers."""
    width = (params * 128 / 12) ** (1 / 3)
    embedding = math.ceil(min(_USUAL_VOCABULARY * width, params / 3))
    count = math.ceil(_MATRICES_IN_A_LAYER * width / 128)
    matrices = [(params - embedding + i) // count for i in range(count)]
    return Model([embedding, *matrices], dtype)


def _read_config(name: str) -> dict[str, Any]:
    from transformers.utils.hub import cached_file

    path = Path(name).expanduser()
    if not path.exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise ValueError("there is no such file or folder")
    file = path if path.is_file() else cached_file(path if path.exists() else name, "config.json")
    if file is None:
        raise ValueError("it has no config.json")
    try:
        # From bytes, json finds the encoding and skips a byte order mark.
        config = json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise ValueError(f"{file} has no model_type")
    return config


def _build(settings: dict[str, Any]) -> Any:
    """Builds the model on the meta device, so that tied weights count once."""
    import transformers

    version = f"transformers {transformers.__version__}"
    if (kind := settings["model_type"]) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{version} does not know its model_type {kind!r}")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(dict(settings))
        named = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            return named(config) if named else transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # transformers has no common base for its errors.
        for key, value in settings.items():
            if isinstance(error, KeyError) and error.args == (value,):
                raise ValueError(f"{version} does not know its {key} {value!r}") from None
        raise ValueError(f"building it raised {type(error).__name__}: {error}") from None


def _dtype_in(settings: dict[str, Any]) -> str:
    """transformers loads a model in float32 unless its config has a dtype."""
    for part in (settings, settings.get("text_config") or {}):
        if given := part.get("dtype") or part.get("torch_dtype"):
            name = str(given).removeprefix("torch.")
            if getattr(torch, name, None) not in layouts.KERNEL_DTYPES:
                raise ValueError(f"its dtype is {given!r}; say with --dtype how it is trained")
            return name
    return "float32"


def read(name: str, dtype: str | None) -> Model:
    """`name` is a Hugging Face name, a folder or a config file. Raises ValueError."""
    try:
        settings = _read_config(name)
        dtype = dtype or _dtype_in(settings)
        module = _build(settings)
    except (ImportError, OSError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        raise ValueError(
            f"cannot read the model {name!r}: {cause}. To plan without it, give --params"
        ) from None
    largest = max(module.parameters(), key=torch.numel)
    uses = sum(param is largest for _, param in module.named_parameters(remove_duplicate=False))
    return Model(list(map(torch.numel, module.parameters())), dtype, uses > 1)
