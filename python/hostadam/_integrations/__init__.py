"""Mends what frameworks would do to a hostadam optimizer: replace it, drop its settings, or move
its state to the GPU. No framework is imported, and other optimizers are treated as before."""

from hostadam._imports import when_imported
from hostadam._integrations import (
    deepspeed_engine,
    distributed_checkpoint,
    fsdp1,
    grad_scaler,
    hugging_face,
    lightning,
    zero_redundancy,
)
from hostadam._overlap import cuda_graphs, guard


def install() -> None:
    when_imported("deepspeed.runtime.engine", deepspeed_engine.patch_engine)
    when_imported("deepspeed.ops.adam.cpu_adam", deepspeed_engine.patch_cpu_adam)
    when_imported("accelerate.accelerator", hugging_face.patch_accelerate)
    when_imported("transformers.trainer", hugging_face.patch_trainer)
    when_imported("torch.distributed.optim.zero_redundancy_optimizer", zero_redundancy.patch)
    when_imported("torch.distributed.checkpoint.state_dict", distributed_checkpoint.patch)
    when_imported("torch.distributed.checkpoint.optimizer", fsdp1.patch_sharded_reader)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", fsdp1.patch)
    when_imported("torch.distributed.fsdp.sharded_grad_scaler", grad_scaler.patch)
    when_imported("torch._dynamo.eval_frame", guard.patch_dynamo)
    when_imported("torch.cuda.graphs", cuda_graphs.patch)
    for name in lightning.MODULES:
        when_imported(name, lightning.patch)
