"""DeepSpeed engines over the toy model."""

import os
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

import toys

# The defaults would take 4 GB of the GPU for each engine.
SMALL_BUCKETS = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}


def config(stage, kind="AdamW", offload=True, dtype="bf16", zero=(), params=(), **more):
    settings = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": stage, "sub_group_size": 200, **SMALL_BUCKETS, **dict(zero)},
        **more,
    }
    if dtype != "fp32":
        settings[dtype] = {"enabled": True, **settings.get(dtype, {})}
    if offload:
        settings["zero_optimization"].setdefault("offload_optimizer", {"device": "cpu"})
    if kind:
        settings["optimizer"] = {"type": kind, "params": {**toys.SETTINGS, **dict(params)}}
    return settings


def groups(module):
    weights = [p for p in module.parameters() if p.dim() == 2]
    biases = [p for p in module.parameters() if p.dim() == 1]
    return [{"params": weights}, {"params": biases, "weight_decay": 0.0}]


def start(settings, make_optimizer=None):
    module = toys.model()
    optimizer = make_optimizer and make_optimizer(groups(module), **toys.SETTINGS)
    return deepspeed.initialize(
        model=module, model_parameters=groups(module), optimizer=optimizer, config=settings
    )[0]


def train(engine, steps):
    """The losses, then every master and moment as DeepSpeed's own accessors show them."""
    dtype = engine.get_data_types()[0]
    results = []
    for step in steps:
        loss = toys.loss_at(engine, step, dtype)
        engine.backward(loss)
        engine.step()
        results.append(loss.detach())
        if (
            engine.zero_optimization_stage() in (1, 2)
            and engine.global_steps - engine.skipped_steps <= 1
        ):
            # DeepSpeed links its accessors to the state after the first group's step, too early.
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
    if engine.zero_optimization_stage() == 0:
        return [*results, *toys.moments(engine.basic_optimizer)]
    for param in engine.module.parameters():
        results.append(safe_get_full_fp32_param(param))
        results += [safe_get_full_optimizer_state(param, key) for key in toys.MOMENTS]
    return [torch.as_tensor(result).to("cpu", copy=True) for result in results]


def make_universal(folder):
    """Converts the checkpoint with the tag "plain" to one with the tag "universal"."""
    dist.barrier()
    if dist.get_rank() == 0:
        paths = ["--input_folder", folder / "plain", "--output_folder", folder / "universal"]
        workers = ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        with mock.patch("sys.argv", ["convert", *map(os.fspath, paths), *workers]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()
