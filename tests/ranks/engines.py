"""DeepSpeed engines over the toy model."""

import collections
import copy
import os
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch.utils import _pytree

import toys
from hostadam._frameworks.deepspeed import releases

STAGES = [1, 2, 3]
# One bf16 weight that rounds the other way moves the next gradients by about this much.
TOLERANCE = {"fp32": 1e-4, "bf16": 0.02, "fp16": 0.005}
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


def start(settings, make_optimizer=None, module=None, **more):
    module = module or toys.model()
    optimizer = make_optimizer and make_optimizer(groups(module), **toys.SETTINGS)
    # Some releases take keys out of the config.
    arguments = {"optimizer": optimizer, "config": copy.deepcopy(settings), **more}
    return deepspeed.initialize(model=module, model_parameters=groups(module), **arguments)[0]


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


def logged(caplog):
    """What rank 0 logged since the last call."""
    lines = [[record.getMessage() for record in caplog.records if record.name == "hostadam"]]
    dist.broadcast_object_list(lines)
    caplog.clear()
    return lines[0]


def forget_releases(monkeypatch):
    """Makes the methods of the ZeRO step unknown, so that new engines take the plain path."""
    unknown = {**releases.record(), releases.ONE_PASS: collections.defaultdict(dict)}
    monkeypatch.setattr(releases, "record", lambda: unknown)


def host_tensors(zero):
    """Every host tensor that a ZeRO optimizer refers to, and the masters' gradients."""
    leaves = _pytree.tree_leaves(list(vars(zero).values()))
    found = [t for t in leaves if torch.is_tensor(t) and t.is_cpu]
    return found + [t.grad for t in found if t.is_leaf and t.grad is not None]


def host_bytes(zero):
    storages = (tensor.untyped_storage() for tensor in host_tensors(zero))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def make_universal(folder):
    """Converts the checkpoint with the tag "plain" to one with the tag "universal"."""
    dist.barrier()
    if dist.get_rank() == 0:
        paths = ["--input_folder", folder / "plain", "--output_folder", folder / "universal"]
        workers = ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        with mock.patch("sys.argv", ["convert", *map(os.fspath, paths), *workers]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()
