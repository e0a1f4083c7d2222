"""Reads the shape of a transformers or diffusers model, and none of its weights or own code."""

import importlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hostadam._placement.job import Model
from hostadam._torch import layouts

Settings = dict[str, Any]

# A pipeline's denoiser is in one of these folders.
_DENOISERS = ("transformer", "unet")


class Found(NamedTuple):
    """A model, and what its config says beside its shape."""

    model: Model
    is_diffusion: bool = False
    # These are the method by which its weights are quantized, and their bits if the config says.
    quantization: str | None = None
    bits: float | None = None


def _read_json(name: str, file_name: str) -> Settings:
    """`name` is a folder or a Hugging Face name."""
    if (folder := Path(name).expanduser()).is_dir():
        file: str | Path = folder / file_name
        if not Path(file).is_file():
            raise FileNotFoundError(f"it has no {file_name}")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ValueError("there is no such file or folder")
    else:
        from transformers.utils.hub import cached_file

        if (file := cached_file(name, file_name)) is None:
            raise FileNotFoundError(f"it has no {file_name}")
    try:
        # From bytes, json finds the encoding and skips a byte order mark.
        settings = json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    return settings if isinstance(settings, dict) else {}


def _read_config(name: str) -> Settings:
    """Returns the config of a model, or that of a pipeline's denoiser."""
    file_names = ["config.json", "model_index.json"]
    if (path := Path(name).expanduser()).is_file():
        name, file_names = str(path.parent), [path.name]
    errors: list[Exception] = []
    for file_name in file_names:
        try:
            settings = _read_json(name, file_name)
        except OSError as error:
            errors.append(error)
            continue
        for part in _DENOISERS:
            if isinstance(settings.get(part), list) and all(settings[part]):
                return _read_json(name, f"{part}/config.json")
        if settings.keys() & {"model_type", "_class_name"}:
            return settings
        errors.append(ValueError(f"{file_name} has no model_type, and no _class_name of diffusers"))
    raise errors[0]


def _plain(settings: Settings) -> Settings:
    """Leaves out the quantization, and each `auto_map`, for which transformers would ask whether
    to run the model's own code."""
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in ("auto_map", "quantization_config")
    }


def _build_with_transformers(settings: Settings) -> Any:
    import transformers

    version = f"transformers {transformers.__version__}"
    unused = ", and the plan does not run the model's own code" * ("auto_map" in settings)
    if (kind := settings["model_type"]) not in transformers.CONFIG_MAPPING:
        raise LookupError(f"{version} does not know its model_type {kind!r}{unused}")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_plain(settings))
        if named := getattr(transformers, name := (config.architectures or [""])[0], None):
            return named(config)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise LookupError(f"{version} does not know its architecture {name!r}{unused}")
        return transformers.AutoModelForCausalLM.from_config(config)
    except KeyError as error:
        for key, value in settings.items():
            if error.args == (value,):
                raise LookupError(f"{version} does not know its {key} {value!r}") from None
        raise


def _build_with_diffusers(settings: Settings) -> Any:
    diffusers = importlib.import_module("diffusers")
    kind: Any = getattr(diffusers, name := str(settings["_class_name"]), None)
    if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
        raise LookupError(f"diffusers {diffusers.__version__} has no model named {name!r}")
    return kind.from_config(_plain(settings))


def _build(settings: Settings) -> Any:
    """Builds the model on the meta device, so that tied weights count once."""
    build = _build_with_diffusers if "_class_name" in settings else _build_with_transformers
    try:
        with torch.device("meta"):
            return build(settings)
    except ImportError:
        raise
    except Exception as error:  # These libraries have no common base for their errors.
        prefix = f"building it raised {type(error).__name__}: " * (type(error) is not LookupError)
        raise ValueError(f"{prefix}{error}") from None


def _parts(settings: Settings) -> list[Settings]:
    """A model for text and images may have a setting in the config of its text part."""
    return [settings, settings.get("text_config") or {}]


def _dtype_in(settings: Settings) -> str:
    """A model is loaded in float32 unless its config has a dtype."""
    for part in _parts(settings):
        if given := part.get("dtype") or part.get("torch_dtype"):
            name = str(given).removeprefix("torch.")
            if getattr(torch, name, None) not in layouts.KERNEL_DTYPES:
                raise ValueError(f"its dtype is {given!r}; say with --dtype how it is trained")
            return name
    return "float32"


def _quantization_in(settings: Settings) -> tuple[str | None, float | None]:
    parts = (part.get("quantization_config") for part in _parts(settings))
    if (given := next((part for part in parts if isinstance(part, dict)), None)) is None:
        return None, None
    method = str(given.get("quant_method", "an unnamed method"))
    # bitsandbytes has a flag for each width, most have a number, and fp8 and mxfp4 have their name.
    widths = [
        *(bits for bits in (4, 8) if given.get(f"load_in_{bits}bit")),
        given.get("bits"),
        *map(int, re.findall(r"fp(\d)$", method)),
    ]
    return method, next((bits for bits in widths if isinstance(bits, int | float)), None)


def _shape_of(module: Any, dtype: str, is_diffusion: bool) -> Model:
    if not (tensors := list(map(torch.numel, module.parameters()))):
        raise ValueError("it has no parameters")
    largest = max(module.parameters(), key=torch.numel)
    uses = sum(param is largest for _, param in module.named_parameters(remove_duplicate=False))
    head, width, layers = None, None, None
    if not is_diffusion:
        head, text = module.get_output_embeddings(), module.config.get_text_config()
        sizes = [getattr(text, name, None) for name in ("hidden_size", "num_hidden_layers")]
        width, layers = (size if isinstance(size, int) else None for size in sizes)
    # GPT-2's linear layers are of a class that transformers calls Conv1D.
    sides = [
        sum(layer.weight.shape)
        for layer in module.modules()
        if (isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D")
        and layer is not head
    ]
    return Model(tensors, dtype, uses > 1, width, layers, getattr(head, "out_features", 0), sides)


def read(name: str, dtype: str | None) -> Found:
    """`name` is a Hugging Face name, a folder or a config file. Raises ValueError."""
    try:
        settings = _read_config(name)
        dtype, is_diffusion = dtype or _dtype_in(settings), "_class_name" in settings
        model = _shape_of(_build(settings), dtype, is_diffusion)
    except (ImportError, OSError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        if isinstance(error, ModuleNotFoundError):
            cause = f"that needs the package {error.name}, which is not installed"
        raise ValueError(
            f"cannot read the model {name!r}: {cause}. To plan without it, give --params"
        ) from None
    return Found(model, is_diffusion, *_quantization_in(settings))
