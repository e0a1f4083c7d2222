"""The figures of `hostadam plan` beside those of simulated runs. `pytest -rP` shows both."""

import json

import pytest
import torch

from hostadam._cli import models
from hostadam._placement.job import Job
from twins import run_python

# Llama 3 8B at a 160th of its size, with the same share of its parameters in the embedding.
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 6400,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
SMALL = {
    "overlap": True,
    "offload_gradients": True,
    "state_dtype": "int8",
    "accumulation_dtype": "bfloat16",
}
CHOICES = [
    {"offload_gradients": False},
    {"offload_gradients": True, "accumulation_dtype": "float32"},
    {**SMALL, "weight_bits": 24},
    {**SMALL, "weight_bits": 16, "gpu_state_bytes": 200 << 20},
]
MEASURE = """
    import gc, json, sys, torch, transformers, hostadam
    from hostadam import _core
    from hostadam._cli import models
    from hostadam._config import Config
    from hostadam._placement import cost
    from hostadam._placement.job import Job
    from twins import memory

    job = Job(models.read(sys.argv[1], None).model, tokens=2)
    config = transformers.AutoConfig.from_pretrained(sys.argv[1])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokens = torch.arange(2)[None]

    def backward():
        model(tokens, labels=tokens).loss.backward()

    def host_bytes():
        gc.collect()
        _core.trim_heap()
        return memory()

    def measure(options):
        torch.cuda.reset_peak_memory_stats()
        options["bytes_in_flight"] = Config().bytes_in_flight // 160
        optimizer = hostadam.AdamW(model.parameters(), **options)
        for _ in range(2):
            backward()
            backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.synchronize()
        held = host_bytes() + optimizer.stats()["host_bytes"]["staging"]
        del optimizer
        measured = torch.cuda.max_memory_allocated(), held - host_bytes()
        return [measured, cost.with_hostadam(job, Config(**options))[:2]]

    # A real driver makes all of the pinned ring resident, and the simulated one does not. So this
    # optimizer keeps the ring alive, which is then counted at its size.
    tiny = torch.ones(1, device="cuda")
    tiny.grad = torch.ones_like(tiny)
    (keeper := hostadam.AdamW([tiny])).step()
    print(json.dumps(list(map(measure, json.loads(sys.argv[2])))))
"""


@pytest.mark.usefixtures("simulator")
def test_gpu_and_host_memory_are_within_five_percent(tmp_path, monkeypatch):
    # glibc would otherwise keep the simulated kernels' large temporaries for a time that varies.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(128 << 10))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    results = json.loads(run_python(MEASURE, tmp_path, json.dumps(CHOICES)).splitlines()[-1])
    print(results)
    for options, (measured, planned) in zip(CHOICES, results, strict=True):
        assert planned == pytest.approx(measured, rel=0.05), options


@pytest.mark.usefixtures("simulator")
def test_the_activations_are_within_ten_percent(tmp_path):
    import transformers

    sizes = {"vocab_size": 4000, "hidden_size": 128, "intermediate_size": 448}
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA, **sizes, "num_hidden_layers": 4}))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        tokens = torch.arange(512).view(4, -1)
    model.activation_checkpointing_enable()
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    planned = Job(models.read(str(tmp_path), None).model, tokens=512).activation_bytes
    print(planned, measured := torch.cuda.max_memory_allocated() - before)
    assert planned == pytest.approx(measured, rel=0.1)
