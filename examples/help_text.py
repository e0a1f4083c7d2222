"""The examples' data and models. The text is Python's own help pages, so nothing is downloaded."""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

TEXT = "\n".join(topics.values())
CONTEXT = 64


def tokens_for(model_name: str | None) -> Tensor:
    """With no model name, the tokens are bytes."""
    if model_name is None:
        return torch.tensor(list(TEXT.encode()))
    from transformers import AutoTokenizer

    return torch.tensor(AutoTokenizer.from_pretrained(model_name)(TEXT, verbose=False).input_ids)


def samples_for(model_name: str | None) -> Any:
    """A dataset, as Hugging Face models take it."""
    windows = tokens_for(model_name).unfold(0, CONTEXT, CONTEXT)
    return [{"input_ids": window, "labels": window} for window in windows]


def causal_lm(model_name: str | None, dtype: torch.dtype = torch.float32) -> Any:
    """A Hugging Face model by name or folder. With no name, a new toy Llama over bytes."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    if model_name is not None:
        return AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)
