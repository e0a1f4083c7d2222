"""Reads the shape of a Hugging Face model, and none of its weights."""

import json
from pathlib import Path
from typing import Any

import torch

from hostadam._placement.job import Model
from hostadam._torch import layouts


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
    text = module.config.get_text_config()
    sizes = [getattr(text, name, None) for name in ("hidden_size", "num_hidden_layers")]
    width, layers = (size if isinstance(size, int) else None for size in sizes)
    return Model(list(map(torch.numel, module.parameters())), dtype, uses > 1, width, layers)
